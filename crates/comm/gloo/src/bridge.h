// What Rust sees of Gloo. bridge.rs documents each call.
#pragma once

#include <exception>
#include <memory>

#include "rust/cxx.h"

namespace rust::behavior {

// Turns every exception into a Rust error. By itself cxx catches only those of std::exception.
template <typename Try, typename Fail>
static void trycatch(Try&& call, Fail&& fail) noexcept try {
  call();
} catch (const std::exception& error) {
  fail(error.what());
} catch (...) {
  fail("an exception of unknown type");
}

}  // namespace rust::behavior

namespace burnring {

struct Combiner;
struct Incoming;
struct Meeting;
struct Outgoing;
class Context;

class Mesh {
 public:
  explicit Mesh(std::shared_ptr<Context> context) : context_(std::move(context)) {}

  void abort() const;
  void close() const;
  void barrier(uint64_t timeout_ms) const;
  void broadcast(rust::Slice<uint8_t> data, int32_t root, uint64_t timeout_ms) const;
  void all_reduce(rust::Slice<uint8_t> data, size_t width, const Combiner& combiner,
                  uint64_t timeout_ms) const;
  void exchange(rust::Slice<const Outgoing> sends, rust::Slice<Incoming> receives,
                uint64_t timeout_ms) const;

 private:
  std::shared_ptr<Context> context_;
};

std::unique_ptr<Mesh> connect(int32_t rank, int32_t size, rust::Str address,
                              rust::Box<Meeting> meeting, uint64_t timeout_ms);

uint32_t version() noexcept;

}  // namespace burnring
