#include "burnring-gloo/src/bridge.h"

#include <array>  // Gloo's headers count on it.
#include <string>
#include <vector>

#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/config.h>
#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/types.h>

#include "burnring-gloo/src/abortable.h"
#include "burnring-gloo/src/bridge.rs.h"

namespace burnring {

using std::chrono::milliseconds;

namespace {

// Gloo's own collectives use the prefixes from 1 up.
constexpr uint8_t kExchangeSlotPrefix = 0x80;

// Each segment is handed over from Gloo's thread, which costs more than the cache saves at its 1 MiB.
constexpr size_t kSegmentLen = 4 << 20;

class MeetingStore final : public gloo::rendezvous::Store {
 public:
  explicit MeetingStore(rust::Box<Meeting> meeting) : meeting_(std::move(meeting)) {}

  void set(const std::string& key, const std::vector<char>& value) override {
    meeting_->set(key, {reinterpret_cast<const uint8_t*>(value.data()), value.size()});
  }

  std::vector<char> get(const std::string& key) override {
    const auto value = meeting_->get(key);
    return {value.begin(), value.end()};
  }

  void wait(const std::vector<std::string>& keys) override {
    for (const auto& key : keys) get(key);
  }

 private:
  rust::Box<Meeting> meeting_;
};

// Older releases of Gloo take the store by reference, and newer ones share it.
template <typename C, typename S, typename D>
auto connect_mesh(C& context, S& store, D& device) -> decltype(context.connectFullMesh(*store, device)) {
  context.connectFullMesh(*store, device);
}

template <typename C, typename S, typename D>
auto connect_mesh(C& context, S& store, D& device) -> decltype(context.connectFullMesh(store, device)) {
  context.connectFullMesh(store, device);
}

// Gloo takes the size of an element from a type, and cuts buffers only between elements.
template <size_t Width>
void set_output(gloo::AllreduceOptions& options, rust::Slice<uint8_t> data) {
  options.setOutput(reinterpret_cast<std::array<uint8_t, Width>*>(data.data()), data.size() / Width);
}

}  // namespace

class Context final : public gloo::rendezvous::Context {
 public:
  using gloo::rendezvous::Context::Context;

  void make_abortable() {
    transportContext_ = abortable = std::make_shared<AbortableTransport>(transportContext_);
  }

  // Gloo itself would follow a null pointer.
  int other(int peer) const {
    if (peer < 0 || peer >= size || peer == rank) throw std::out_of_range("there is no such peer");
    return peer;
  }

  std::shared_ptr<AbortableTransport> abortable;
};

std::unique_ptr<Mesh> connect(int32_t rank, int32_t size, rust::Str address,
                              rust::Box<Meeting> meeting, uint64_t timeout_ms) {
  gloo::transport::tcp::attr place;
  place.hostname = std::string(address);
  auto device = gloo::transport::tcp::CreateDevice(place);
  auto store = std::make_shared<MeetingStore>(std::move(meeting));
  auto context = std::make_shared<Context>(rank, size);
  context->setTimeout(milliseconds(timeout_ms));
  connect_mesh(*context, store, device);
  context->make_abortable();
  return std::make_unique<Mesh>(std::move(context));
}

uint32_t version() noexcept { return GLOO_VERSION; }

void Mesh::abort() const { context_->abortable->abort(); }

void Mesh::close() const { context_->closeConnections(); }

void Mesh::barrier(uint64_t timeout_ms) const {
  gloo::BarrierOptions options(context_);
  options.setTimeout(milliseconds(timeout_ms));
  gloo::barrier(options);
}

void Mesh::broadcast(rust::Slice<uint8_t> data, int32_t root, uint64_t timeout_ms) const {
  gloo::BroadcastOptions options(context_);
  options.setOutput(data.data(), data.size());
  options.setRoot(root);
  options.setTimeout(milliseconds(timeout_ms));
  gloo::broadcast(options);
}

void Mesh::all_reduce(rust::Slice<uint8_t> data, size_t width, const Combiner& combiner,
                      uint64_t timeout_ms) const {
  gloo::AllreduceOptions options(context_);
  switch (width) {
    case 1: set_output<1>(options, data); break;
    case 2: set_output<2>(options, data); break;
    case 4: set_output<4>(options, data); break;
    case 8: set_output<8>(options, data); break;
    default: throw std::invalid_argument("no element is that wide");
  }
  options.setReduceFunction([&](void* into, const void* left, const void* right, size_t count) {
    if (into != left) throw std::logic_error("an all-reduce in place has left its place");
    combiner.apply({static_cast<uint8_t*>(into), count * width},
                   {static_cast<const uint8_t*>(right), count * width});
  });
  options.setMaxSegmentSize(kSegmentLen);
  options.setTimeout(milliseconds(timeout_ms));
  gloo::allreduce(options);
}

void Mesh::exchange(rust::Slice<const Outgoing> sends, rust::Slice<Incoming> receives,
                    uint64_t timeout_ms) const {
  const auto slot = gloo::Slot::build(kExchangeSlotPrefix, 0);
  std::vector<std::unique_ptr<gloo::transport::UnboundBuffer>> arriving, leaving;
  for (auto& [peer, bytes] : receives) {
    arriving.push_back(context_->createUnboundBuffer(bytes.data(), bytes.size()));
    arriving.back()->recv(context_->other(peer), slot);
  }
  for (auto& [peer, bytes] : sends) {
    leaving.push_back(context_->createUnboundBuffer(const_cast<uint8_t*>(bytes.data()), bytes.size()));
    leaving.back()->send(context_->other(peer), slot);
  }
  for (auto& buffer : arriving) buffer->waitRecv(milliseconds(timeout_ms));
  for (auto& buffer : leaving) buffer->waitSend(milliseconds(timeout_ms));
}

}  // namespace burnring
