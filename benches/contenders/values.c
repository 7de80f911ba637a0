#include "values.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

// Values repeat after this many elements. It is prime, so a block in the wrong place shows.
enum { PERIOD = 1021 };

// Each holds two periods, so that one can be read from any place.
static float inputs[MAX_RANKS][2 * PERIOD], sums[2 * PERIOD];

static size_t at_most_a_period(size_t len) { return len < PERIOD ? len : PERIOD; }

void values_prepare(const struct bench_case *c) {
  // Each all-reduce in place after the first adds up as many equal values as there are ranks.
  double growth = c->collective == ALL_REDUCE ? pow(c->ranks, c->calls - 1) : 1;
  for (uint32_t place = 0; place < PERIOD; place++) {
    double sum = 0;
    for (int rank = 0; rank < c->ranks; rank++) {
      uint32_t hash = (rank * PERIOD + place + 1) * 0x9e3779b1u;
      hash = (hash ^ hash >> 15) * 0x85ebca6bu;
      sum += inputs[rank][place] = inputs[rank][place + PERIOD] = 1 + (hash >> 24);
    }
    sums[place] = sums[place + PERIOD] = sum * growth;
  }
}

void values_fill(const struct bench_case *c, size_t batch) {
  const float *period = inputs[c->rank] + batch % PERIOD;
  for (size_t done = 0; done < c->input_len; done += PERIOD)
    memcpy(c->input + done, period, at_most_a_period(c->input_len - done) * sizeof(float));
  memset(c->output, 0, c->output_len * sizeof(float));
}

// Compares `len` elements from `start` in `found` with those from `offset` in `source`.
static void expect(const float *found, size_t start, size_t len, const float *source,
                   size_t offset) {
  const float *right = source + offset % PERIOD;
  for (size_t at = start; at < start + len; at += PERIOD) {
    size_t piece = at_most_a_period(start + len - at);
    if (memcmp(found + at, right, piece * sizeof(float)) == 0) continue;
    // Repeated sums round unless the ranks are a power of two.
    for (size_t i = 0; i < piece; i++)
      if (!(fabsf(found[at + i] - right[i]) <= right[i] * 2e-5f))
        harness_fail("wrong result: element %zu is %g, and should be %g", at + i, found[at + i],
                     right[i]);
  }
}

void values_check(const struct bench_case *c, size_t batch) {
  size_t block = c->block, own_share = batch + c->rank * block;
  if (c->rank != 0 && (c->collective == REDUCE || c->collective == GATHER)) return;
  switch (c->collective) {
    case ALL_REDUCE:
    case REDUCE:
      expect(c->input, 0, c->count, sums, batch);
      break;
    case BROADCAST:
      expect(c->input, 0, c->count, inputs[0], batch);
      break;
    case ALL_GATHER:
    case GATHER:
      for (int from = 0; from < c->ranks; from++)
        expect(c->output, from * block, block, inputs[from], batch);
      break;
    case REDUCE_SCATTER:
      expect(c->output, 0, block, sums, own_share);
      break;
    case ALL_TO_ALL:
      for (int from = 0; from < c->ranks; from++)
        expect(c->output, from * block, block, inputs[from], own_share);
      break;
    case SCATTER:
      expect(c->output, 0, block, inputs[0], own_share);
      break;
    case BARRIER:
      break;
  }
}
