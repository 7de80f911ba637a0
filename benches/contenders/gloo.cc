// Gloo, called directly, as a contender.
//
// Gloo has collectives as functions, which PyTorch calls, and as older classes that bind their
// buffers once. Only the classes can bypass the I/O thread: their names may end in `+blocking` or
// `+polling`. All that can be made ahead is made before the clock starts.
#include <gloo/allgather.h>
#include <gloo/allgather_ring.h>
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/barrier_all_to_all.h>
#include <gloo/barrier_all_to_one.h>
#include <gloo/broadcast.h>
#include <gloo/broadcast_one_to_all.h>
#include <gloo/config.h>
#include <gloo/gather.h>
#include <gloo/reduce.h>
#include <gloo/reduce_scatter.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/rendezvous/prefix_store.h>
#include <gloo/scatter.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <map>

#include "harness.h"

namespace {

using Context = std::shared_ptr<gloo::Context>;
using Call = std::function<void()>;

void add(void *sum, const void *left, const void *right, size_t count) {
  auto *a = static_cast<const float *>(left), *b = static_cast<const float *>(right);
  std::transform(a, a + count, b, static_cast<float *>(sum), std::plus<float>());
}

template <typename Class, typename... Arguments>
Call instance(Arguments... arguments) {
  return [algorithm = std::make_shared<Class>(arguments...)] { algorithm->run(); };
}

// Gloo's only reduce-scatter overwrites its input, which no other contender may.
Call reduce_scatter_on_a_copy(const bench_case &c, const Context &context) {
  auto copy = std::make_shared<std::vector<float>>(c.count);
  Call run = instance<gloo::ReduceScatterHalvingDoubling<float>>(
      context, std::vector{copy->data()}, c.count, std::vector<int>(c.ranks, c.block));
  return [=] {
    std::copy_n(c.input, c.count, copy->data());
    run();
    std::copy_n(copy->data(), c.block, c.output);
  };
}

Call bind_class(const bench_case &c, const Context &context, const std::string &name) {
  std::vector inputs{c.input};
  auto is = [&](collective kind, const char *text) { return c.collective == kind && name == text; };
  if (is(ALL_REDUCE, "whole-ring"))
    return instance<gloo::AllreduceRing<float>>(context, inputs, c.count);
  if (is(ALL_REDUCE, "chunked-ring"))
    return instance<gloo::AllreduceRingChunked<float>>(context, inputs, c.count);
  if (is(ALL_REDUCE, "halving-doubling"))
    return instance<gloo::AllreduceHalvingDoubling<float>>(context, inputs, c.count);
  if (is(BROADCAST, "one-to-all"))
    return instance<gloo::BroadcastOneToAll<float>>(context, inputs, c.count);
  if (is(ALL_GATHER, "ring"))
    return instance<gloo::AllgatherRing<float>>(context, std::vector<const float *>{c.input},
                                                c.output, c.block);
  if (is(REDUCE_SCATTER, "halving-doubling")) return reduce_scatter_on_a_copy(c, context);
  if (is(BARRIER, "all-to-all")) return instance<gloo::BarrierAllToAll>(context);
  if (is(BARRIER, "all-to-one")) return instance<gloo::BarrierAllToOne>(context);
  return nullptr;
}

template <typename Options, typename Run, typename Set>
Call function(const Context &context, Run run, Set set) {
  auto options = std::make_shared<Options>(context);
  set(*options);
  return [=] { run(*options); };
}

// Every rank of a reduce needs an output to work in.
Call reduce(const Context &context, float *input, float *output, size_t count, int root) {
  return function<gloo::ReduceOptions>(context, gloo::reduce, [&](auto &options) {
    if (input != output) options.setInput(input, count);
    options.setOutput(output, count);
    options.setRoot(root);
    options.setReduceFunction(add);
  });
}

Call reduce_to_each_rank(const bench_case &c, const Context &context) {
  auto spare = std::make_shared<std::vector<float>>(c.block);
  std::vector<Call> calls;
  for (int root = 0; root < c.ranks; root++) {
    float *output = root == c.rank ? c.output : spare->data();
    calls.push_back(reduce(context, c.input + root * c.block, output, c.block, root));
  }
  return [calls, spare] {
    for (const Call &call : calls) call();
  };
}

Call bind_function(const bench_case &c, const Context &context, const std::string &name) {
  auto set_buffers = [&](auto &options) {
    options.setInput(c.input, c.input_len);
    if (c.output_len > 0) options.setOutput(c.output, c.output_len);
  };
  switch (c.collective) {
    case ALL_REDUCE:
      return function<gloo::AllreduceOptions>(context, gloo::allreduce, [&](auto &options) {
        options.setOutput(c.input, c.count);
        options.setReduceFunction(add);
        if (name == "bcube") options.setAlgorithm(gloo::AllreduceOptions::Algorithm::BCUBE);
      });
    case BROADCAST:
      return function<gloo::BroadcastOptions>(context, gloo::broadcast, [&](auto &options) {
        options.setOutput(c.input, c.count);
        options.setRoot(0);
      });
    case REDUCE:
      return reduce(context, c.input, c.input, c.count, 0);
    case ALL_GATHER:
      return function<gloo::AllgatherOptions>(context, gloo::allgather, set_buffers);
    case REDUCE_SCATTER:
      return reduce_to_each_rank(c, context);
    case ALL_TO_ALL:
      return function<gloo::AlltoallOptions>(context, gloo::alltoall, set_buffers);
    case GATHER:
      return function<gloo::GatherOptions>(context, gloo::gather, [&](auto &options) {
        set_buffers(options);
        options.setRoot(0);
      });
    case SCATTER:
      return function<gloo::ScatterOptions>(context, gloo::scatter, [&](auto &options) {
        std::vector<float *> blocks;
        for (size_t at = 0; at < c.input_len; at += c.block) blocks.push_back(c.input + at);
        if (c.rank == 0) options.setInputs(blocks, c.block);
        options.setOutput(c.output, c.block);
        options.setRoot(0);
      });
    case BARRIER:
      return function<gloo::BarrierOptions>(context, gloo::barrier, [](auto &) {});
  }
  return nullptr;
}

// The classes get a set of connections for each way of waiting, which cannot be changed back. The
// functions get their own: a class shrinks a socket's send buffer to its message, and they would
// crawl through it.
std::map<std::string, Context> connect() {
  int rank = std::stoi(harness_setting("RANK")), ranks = std::stoi(harness_setting("WORLD_SIZE"));
  gloo::transport::tcp::attr interface;
  interface.iface = harness_setting("BENCH_INTERFACE");
  interface.ai_family = AF_INET;
  auto device = gloo::transport::tcp::CreateDevice(interface);
  gloo::rendezvous::FileStore files(harness_setting("BENCH_FOLDER"));

  std::map<std::string, Context> contexts;
  for (std::string use : {"functions", "classes", "classes+blocking", "classes+polling"}) {
    auto context = std::make_shared<gloo::rendezvous::Context>(rank, ranks);
    gloo::rendezvous::PrefixStore store(use, files);
    context->setTimeout(std::chrono::minutes(10));
    context->connectFullMesh(store, device);
    for (int peer = 0; peer < ranks; peer++)
      if (peer != rank && use.find('+') != use.npos)
        context->getPair(peer)->setSync(true, use == "classes+polling");
    contexts[use] = context;
  }
  return contexts;
}

}  // namespace

int main() try {
  auto contexts = connect();
  auto version = gloo::MakeString("Gloo ", GLOO_VERSION_MAJOR, ".", GLOO_VERSION_MINOR, ".",
                                  GLOO_VERSION_PATCH);
  harness_join(version.c_str(), nullptr);

  for (bench_case c; harness_next_case(&c);) {
    std::string algorithm = c.algorithm, name = algorithm.substr(0, algorithm.find('+'));
    Call call = name == "default" || name == "bcube"
                    ? bind_function(c, contexts.at("functions"), name)
                    : bind_class(c, contexts.at("classes" + algorithm.substr(name.size())), name);
    if (!call) harness_fail("Gloo has no algorithm %s", c.algorithm);
    while (harness_next_batch(&c))
      for (size_t i = 0; i < c.calls; i++) call();
  }
} catch (const std::exception &error) {
  harness_fail("%s", error.what());
}
