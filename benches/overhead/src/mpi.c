// The ways in which a program would sum floats with MPI. direct.rs describes the functions.

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

static float *values, *result;
static int count;

static void in_place(void) {
  MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void to_another_buffer(void) {
  MPI_Allreduce(values, result, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void non_blocking(void) {
  MPI_Request request;
  MPI_Iallreduce(values, result, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

void direct_mpi_prepare(float *new_values, size_t new_count) {
  values = new_values;
  count = (int)new_count;
  free(result);
  result = malloc(new_count * sizeof(float));
  memset(result, 1, new_count * sizeof(float));
}

const float *direct_mpi_run(size_t way) {
  void (*const ways[])(void) = {in_place, to_another_buffer, non_blocking};
  ways[way]();
  return way == 0 ? values : result;
}
