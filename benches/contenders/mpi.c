// Open MPI or MPICH as a contender. An algorithm is `default`, or a name that the library knows. For
// Open MPI that is one of the `tuned` component, with an optional `/bytes` for the size of its segments.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "harness.h"

static int find_variable(const char *pattern, const char *collective) {
  char name[96];
  int index;
  snprintf(name, sizeof name, pattern, collective);
  if (MPI_T_cvar_get_index(name, &index) != MPI_SUCCESS) harness_fail("there is no %s", name);
  return index;
}

static void write_variable(int index, int value) {
  MPI_T_cvar_handle handle;
  int count;
  if (MPI_T_cvar_handle_alloc(index, NULL, &handle, &count) != MPI_SUCCESS ||
      MPI_T_cvar_write(handle, &value) != MPI_SUCCESS)
    harness_fail("the library refuses to change its algorithm");
  MPI_T_cvar_handle_free(&handle);
}

#ifdef MPICH

static const char *const NAMES[] = {
    [ALL_REDUCE] = "ALLREDUCE", [BROADCAST] = "BCAST", [REDUCE] = "REDUCE",
    [ALL_GATHER] = "ALLGATHER", [GATHER] = "GATHER",   [REDUCE_SCATTER] = "REDUCE_SCATTER",
    [ALL_TO_ALL] = "ALLTOALL",  [SCATTER] = "SCATTER", [BARRIER] = "BARRIER",
};

// The variable has no enumeration. Its description lists the choices in order, after one line.
static int find_choice(int variable, const char *wanted) {
  char text[4096];
  int unused, no_text = 0, len = sizeof text, value = 0;
  MPI_Datatype type;
  MPI_T_enum none;
  MPI_T_cvar_get_info(variable, NULL, &no_text, &unused, &type, &none, text, &len, &unused, &unused);
  for (char *line = text, name[64]; (line = strchr(line + 1, '\n')); value++)
    if (sscanf(line, "%63s", name) == 1 && strcmp(name, wanted) == 0) return value;
  harness_fail("MPICH has no algorithm %s", wanted);
}

static MPI_Comm communicator_for(const struct bench_case *c) {
  int variable = find_variable("MPIR_CVAR_%s_INTRA_ALGORITHM", NAMES[c->collective]);
  bool is_default = strcmp(c->algorithm, "default") == 0;
  write_variable(variable, find_choice(variable, is_default ? "auto" : c->algorithm));
  return MPI_COMM_WORLD;
}

#else

static const char *const NAMES[] = {
    [ALL_REDUCE] = "allreduce", [BROADCAST] = "bcast", [REDUCE] = "reduce",
    [ALL_GATHER] = "allgather", [GATHER] = "gather",   [REDUCE_SCATTER] = "reduce_scatter",
    [ALL_TO_ALL] = "alltoall",  [SCATTER] = "scatter", [BARRIER] = "barrier",
};

static int find_choice(int variable, const char *wanted) {
  MPI_T_enum choices;
  int unused, no_text = 0, count;
  MPI_Datatype type;
  MPI_T_cvar_get_info(variable, NULL, &no_text, &unused, &type, &choices, NULL, &unused, &unused,
                      &unused);
  MPI_T_enum_get_info(choices, &count, NULL, &no_text);
  for (int index = 0; index < count; index++) {
    char name[64];
    int value, len = sizeof name;
    MPI_T_enum_get_item(choices, index, &value, name, &len);
    if (strcmp(name, wanted) == 0) return value;
  }
  harness_fail("Open MPI has no algorithm %s", wanted);
}

// A communicator takes the algorithms that are set when it is made.
static MPI_Comm communicator_for(const struct bench_case *c) {
  if (strcmp(c->algorithm, "default") == 0) return MPI_COMM_WORLD;
  char name[sizeof c->algorithm];
  const char *collective = NAMES[c->collective];
  int segment_bytes = 0, variable = find_variable("coll_tuned_%s_algorithm", collective);
  sscanf(c->algorithm, "%63[^/]/%d", name, &segment_bytes);
  write_variable(variable, find_choice(variable, name));
  if (c->collective != BARRIER)
    write_variable(find_variable("coll_tuned_%s_algorithm_segmentsize", collective), segment_bytes);
  MPI_Comm communicator;
  MPI_Comm_dup(MPI_COMM_WORLD, &communicator);
  return communicator;
}

#endif

// An error ends the job, which is MPI's default.
static void call(const struct bench_case *c, const int *blocks, MPI_Comm world) {
  float *in = c->input, *out = c->output;
  int count = c->count, block = c->block;
  switch (c->collective) {
    case ALL_REDUCE:
      MPI_Allreduce(MPI_IN_PLACE, in, count, MPI_FLOAT, MPI_SUM, world);
      break;
    case BROADCAST:
      MPI_Bcast(in, count, MPI_FLOAT, 0, world);
      break;
    case REDUCE:
      MPI_Reduce(c->rank ? in : MPI_IN_PLACE, c->rank ? NULL : in, count, MPI_FLOAT, MPI_SUM, 0,
                 world);
      break;
    case ALL_GATHER:
      MPI_Allgather(in, block, MPI_FLOAT, out, block, MPI_FLOAT, world);
      break;
    case REDUCE_SCATTER:
      MPI_Reduce_scatter(in, out, blocks, MPI_FLOAT, MPI_SUM, world);
      break;
    case ALL_TO_ALL:
      MPI_Alltoall(in, block, MPI_FLOAT, out, block, MPI_FLOAT, world);
      break;
    case GATHER:
      MPI_Gather(in, block, MPI_FLOAT, out, block, MPI_FLOAT, 0, world);
      break;
    case SCATTER:
      MPI_Scatter(in, block, MPI_FLOAT, out, block, MPI_FLOAT, 0, world);
      break;
    case BARRIER:
      MPI_Barrier(world);
      break;
  }
}

static void progress(void) {
  int found;
  MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv) {
  char version[MPI_MAX_LIBRARY_VERSION_STRING];
  int unused;
  // In this order, since Open MPI keeps the thread level that it was given last.
  MPI_T_init_thread(MPI_THREAD_SINGLE, &unused);
  MPI_Init(&argc, &argv);
  MPI_Get_library_version(version, &unused);
  for (char *tab; (tab = strchr(version, '\t'));) *tab = ' ';
  harness_join(version, progress);

  for (struct bench_case c; harness_next_case(&c);) {
    int blocks[c.ranks];
    for (int rank = 0; rank < c.ranks; rank++) blocks[rank] = c.block;
    MPI_Comm world = communicator_for(&c);
    while (harness_next_batch(&c))
      for (size_t i = 0; i < c.calls; i++) call(&c, blocks, world);
    if (world != MPI_COMM_WORLD) MPI_Comm_free(&world);
  }
  MPI_T_finalize();
  MPI_Finalize();
}
