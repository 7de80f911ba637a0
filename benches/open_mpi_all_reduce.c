// Open MPI's side of `cargo xtask compare`: an in-place f32 sum all-reduce, timed the way that
// `burnring bench` times it. The arguments are sizes in bytes, and rank 0 prints the microseconds
// for each on a line.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define SAMPLES 9
#define PERIOD 1021

static int rank, world_size;

static void fail(const char *reason) {
  fprintf(stderr, "rank %d: %s\n", rank, reason);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
}

static void all_reduce(float *values, int count) {
  MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static int iterations_for(size_t bytes) {
  if (bytes <= 64 * 1024) return 200;
  if (bytes <= 1024 * 1024) return 20;
  return 3;
}

// Checks one call, and then returns the slowest rank's mean seconds over calls in a row.
static double sample(float *values, int count) {
  for (int place = 0; place < count; place++) values[place] = rank + place % PERIOD;
  all_reduce(values, count);
  float sum_of_ranks = world_size * (world_size - 1) / 2;
  for (int place = 0; place < count; place++) {
    if (values[place] != sum_of_ranks + world_size * (place % PERIOD)) fail("a sum is wrong");
  }

  int iterations = iterations_for(count * sizeof(float));
  MPI_Barrier(MPI_COMM_WORLD);
  double start = MPI_Wtime();
  for (int left = iterations; left > 0; left--) all_reduce(values, count);
  double mine = (MPI_Wtime() - start) / iterations, slowest;
  MPI_Allreduce(&mine, &slowest, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return slowest;
}

static double median_seconds(float *values, int count) {
  double sorted[SAMPLES];
  sample(values, count); // The first sample only warms up.
  for (int taken = 0; taken < SAMPLES; taken++) {
    double seconds = sample(values, count);
    int place = taken;
    for (; place > 0 && sorted[place - 1] > seconds; place--) sorted[place] = sorted[place - 1];
    sorted[place] = seconds;
  }
  return sorted[SAMPLES / 2];
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  for (char **size = argv + 1; *size; size++) {
    unsigned long long count = strtoull(*size, NULL, 10) / sizeof(float);
    if (count == 0 || count >> 31) fail("MPI takes from 1 to 2^31 - 1 elements");
    float *values = malloc(count * sizeof(float));
    if (!values) fail("out of memory");
    double seconds = median_seconds(values, count);
    if (rank == 0) printf("%.3f\n", seconds * 1e6);
    free(values);
  }
  return MPI_Finalize();
}
