// Gloo has no way to end a collective from another thread. But every collective waits on buffers
// that it gets from its transport, and those waits can be ended. So this stands between the two.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <unordered_set>

#include <gloo/transport/context.h>
#include <gloo/transport/unbound_buffer.h>

namespace burnring {

class AbortableTransport final : public gloo::transport::Context {
  using Buffer = gloo::transport::UnboundBuffer;
  using Pair = gloo::transport::Pair;

 public:
  explicit AbortableTransport(std::shared_ptr<Context> inner)
      : Context(inner->rank, inner->size), inner_(std::move(inner)) {}

  // Makes every wait throw, those under way too.
  void abort() {
    std::lock_guard lock(live_mutex_);
    aborted_ = true;
    for (Buffer* buffer : live_) {
      buffer->abortWaitRecv();
      buffer->abortWaitSend();
    }
  }

  std::unique_ptr<Pair>& getPair(int rank) override { return inner_->getPair(rank); }

  std::unique_ptr<Pair>& createPair(int rank) override { return inner_->createPair(rank); }

  std::unique_ptr<Buffer> createUnboundBuffer(void* ptr, size_t size) override {
    return std::make_unique<Watched>(*this, inner_->createUnboundBuffer(ptr, size));
  }

 private:
  class Watched final : public Buffer {
   public:
    Watched(AbortableTransport& owner, std::unique_ptr<Buffer> inner)
        : Buffer(inner->ptr, inner->size), owner_(owner), inner_(std::move(inner)) {
      std::lock_guard lock(owner_.live_mutex_);
      owner_.live_.insert(inner_.get());
    }

    ~Watched() override {
      std::lock_guard lock(owner_.live_mutex_);
      owner_.live_.erase(inner_.get());
    }

    // Gloo's collectives ignore a wait that returns false, and would go on with missing data.
    bool waitRecv(int* rank, std::chrono::milliseconds timeout) override {
      return require(!owner_.aborted_ && inner_->waitRecv(rank, timeout));
    }

    bool waitSend(int* rank, std::chrono::milliseconds timeout) override {
      return require(!owner_.aborted_ && inner_->waitSend(rank, timeout));
    }

    void abortWaitRecv() override { inner_->abortWaitRecv(); }

    void abortWaitSend() override { inner_->abortWaitSend(); }

    void send(int rank, uint64_t slot, size_t offset, size_t len) override {
      inner_->send(rank, slot, offset, len);
    }

    void recv(int rank, uint64_t slot, size_t offset, size_t len) override {
      inner_->recv(rank, slot, offset, len);
    }

    void recv(std::vector<int> ranks, uint64_t slot, size_t offset, size_t len) override {
      inner_->recv(std::move(ranks), slot, offset, len);
    }

   private:
    static bool require(bool completed) {
      if (!completed) throw std::runtime_error("the call was aborted");
      return true;
    }

    AbortableTransport& owner_;
    std::unique_ptr<Buffer> inner_;
  };

  std::shared_ptr<Context> inner_;
  std::atomic<bool> aborted_{false};
  std::mutex live_mutex_;
  std::unordered_set<Buffer*> live_;
};

}  // namespace burnring
