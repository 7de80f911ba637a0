// The one method by which `cargo xtask bench` times every contender. A rank is this loop:
//
//   harness_join(version, NULL);
//   for (struct bench_case c; harness_next_case(&c);)
//     while (harness_next_batch(&c))
//       for (size_t call = 0; call < c.calls; call++) collective(&c);
//
// The harness fills the buffers, lines the ranks up, reads the clock and checks the results.
// benches/worker/src/harness.rs and pytorch.py repeat these declarations.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

// Reductions are sums, and the root is rank 0. The first three work in place, on the input.
enum collective {
  ALL_REDUCE,
  BROADCAST,
  REDUCE,
  ALL_GATHER,
  REDUCE_SCATTER,
  ALL_TO_ALL,
  GATHER,
  SCATTER,
  BARRIER,
};

struct bench_case {
  enum collective collective;
  int rank, ranks;
  size_t count;  // The elements in the largest buffer.
  size_t block;  // One rank's share of them.
  size_t calls;  // The calls in a batch.
  // A contender may point these at memory of its own before the first batch.
  float *input, *output;
  size_t input_len, output_len;
  char algorithm[64];
};

// Reports to the driver. `progress`, unless null, is called while the harness waits for other
// ranks, for a library that may return from a call with bytes still to send.
void harness_join(const char *version, void (*progress)(void));

// Sleeps until the driver names a case. False when there are no more.
bool harness_next_case(struct bench_case *c);

// Stops the clock on the last batch and starts it on the next. False when the case is done.
bool harness_next_batch(struct bench_case *c);

// Prints the cause for the driver to show, and exits.
__attribute__((noreturn, format(printf, 1, 2))) void harness_fail(const char *format, ...);

// The value of a variable that the driver sets.
const char *harness_setting(const char *name);

// For the bare loops: memory that all ranks share, another rank's input, and one turn of a wait.
enum { HARNESS_SCRATCH_BYTES = 4 << 20 };
void *harness_scratch(void);
const float *harness_input_of(int rank);
void harness_relax(void);

#ifdef __cplusplus
}
#endif
