// The ways in which a program would sum floats with Gloo. direct.rs describes the functions.

#include <array>
#include <cstring>
#include <memory>

#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

namespace {

std::shared_ptr<gloo::rendezvous::Context> context;
// The older interface, in which an object is made once for a buffer and then run many times.
// None is ever destroyed: a late notice for one that is gone would block its connection.
gloo::Algorithm* prepared[2];
float* values;
size_t count;

void allreduce(gloo::AllreduceOptions::Algorithm algorithm, size_t segment_len = 1 << 20) {
  gloo::AllreduceOptions options(context);
  options.setAlgorithm(algorithm);
  options.setMaxSegmentSize(segment_len);
  options.setOutput(values, count);
  options.setReduceFunction(static_cast<void (*)(void*, const void*, const void*, size_t)>(gloo::sum<float>));
  gloo::allreduce(options);
}

}  // namespace

extern "C" void direct_gloo_connect(int rank, int size, const char* folder) noexcept {
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  gloo::rendezvous::FileStore store(folder);
  context = std::make_shared<gloo::rendezvous::Context>(rank, size);
  context->connectFullMesh(store, device);
}

extern "C" void direct_gloo_prepare(float* new_values, size_t new_count) noexcept {
  values = new_values;
  count = new_count;
  prepared[0] = new gloo::AllreduceRingChunked<float>(context, {values}, count);
  prepared[1] = new gloo::AllreduceHalvingDoubling<float>(context, {values}, count);
}

extern "C" const float* direct_gloo_run(size_t way) noexcept {
  switch (way) {
    case 0: allreduce(gloo::AllreduceOptions::Algorithm::RING); break;
    case 1: allreduce(gloo::AllreduceOptions::Algorithm::BCUBE); break;
    case 2: allreduce(gloo::AllreduceOptions::Algorithm::RING, 4 << 20); break;
    default: prepared[way - 3]->run();
  }
  return values;
}
