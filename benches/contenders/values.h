// Inputs that differ by rank, place and batch, and the results that they must give.
#pragma once

#include "harness.h"

enum { MAX_RANKS = 64 };

void values_prepare(const struct bench_case *c);
void values_fill(const struct bench_case *c, size_t batch);

// Fails the rank at the first wrong element.
void values_check(const struct bench_case *c, size_t batch);
