// The ranks' side of the method. xtask/src/bench/team.rs is the driver's side of the protocol.
#define _GNU_SOURCE
#include "harness.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <malloc.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

#include "values.h"

enum { MAX_BATCHES = 200, SPIN_NS = 5000, STAY_AWAKE_NS = 200000, NAP_US = 50 };

enum phase { WARMING_UP, TIMING, DONE };

// The start of a file that every rank of every contender maps. Each rank's input and output follow,
// so all contenders work on the very same pages.
struct arena {
  _Alignas(128) atomic_int arrived;
  _Alignas(128) atomic_uint meetings;
  _Alignas(128) _Atomic enum phase next_phase;
  _Alignas(4096) char scratch[HARNESS_SCRATCH_BYTES];
};

static struct arena *arena;
static size_t buffer_bytes;
static int rank, ranks;
static bool is_crowded;
static void (*make_progress)(void);
static FILE *commands, *replies;

static struct {
  int64_t warm_up_ns, timing_ns, lateness_ns;
  enum phase phase;
  int64_t phase_start, cpu_ns;
  size_t batches_begun, batches_timed;
  int64_t starts[MAX_BATCHES], ends[MAX_BATCHES];
} sample;

static int64_t read_clock(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static int64_t now(void) { return read_clock(CLOCK_MONOTONIC); }

static float *buffer(int index) { return (float *)((char *)(arena + 1) + index * buffer_bytes); }

static void map_arena(void) {
  buffer_bytes = strtoull(harness_setting("BENCH_BUFFER_BYTES"), NULL, 10);
  size_t bytes = sizeof *arena + 2 * ranks * buffer_bytes;
  int file = open(harness_setting("BENCH_ARENA"), O_RDWR | O_CLOEXEC);
  if (file < 0 || ftruncate(file, bytes) != 0 ||
      (arena = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)) == MAP_FAILED)
    harness_fail("cannot map the buffers: %s", strerror(errno));
  close(file);
}

void harness_join(const char *version, void (*progress)(void)) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  rank = atoi(harness_setting("RANK"));
  ranks = atoi(harness_setting("WORLD_SIZE"));
  is_crowded = atoi(harness_setting("BENCH_CROWDED"));
  make_progress = progress;
  map_arena();

  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", harness_setting("BENCH_DRIVER"));
  int driver = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(driver, (struct sockaddr *)&address, sizeof address) != 0)
    harness_fail("cannot reach the driver: %s", strerror(errno));
  commands = fdopen(driver, "r");
  replies = fdopen(dup(driver), "w");
  fprintf(replies, "%.*s\n", (int)strcspn(version, ",\n"), version);
  fflush(replies);
}

// A barrier. Ranks leave a sharp one together, and a patient one leaves the cores to those at work.
enum manner { SHARP, PATIENT };

static void meet(enum manner manner) {
  unsigned meeting = arena->meetings;
  if (++arena->arrived == ranks) {
    arena->arrived = 0;
    arena->meetings++;
    return;
  }
  for (int64_t since = now(); arena->meetings == meeting;) {
    int64_t waited = now() - since;
    if (!is_crowded && waited < SPIN_NS) continue;
    if (manner == PATIENT && make_progress) make_progress();
    if (manner == PATIENT && !make_progress && waited > STAY_AWAKE_NS)
      usleep(NAP_US);
    else
      sched_yield();
  }
}

static void set_lengths(struct bench_case *c) {
  c->block = c->count / ranks;
  c->input_len = c->output_len = c->count;
  if (c->collective <= REDUCE) c->output_len = 0;
  if (c->collective == ALL_GATHER || c->collective == GATHER) c->input_len = c->block;
  if (c->collective == REDUCE_SCATTER || c->collective == SCATTER) c->output_len = c->block;
  if (c->collective == GATHER && rank != 0) c->output_len = 0;
  if (c->collective == SCATTER && rank != 0) c->input_len = 0;
}

bool harness_next_case(struct bench_case *c) {
  // Replying here and not after the last batch keeps a contender's tidying out of the next one's time.
  if (sample.phase == DONE) {
    fprintf(replies, "%" PRId64, sample.cpu_ns);
    for (size_t batch = 0; batch < sample.batches_timed; batch++)
      fprintf(replies, " %" PRId64 " %" PRId64, sample.starts[batch], sample.ends[batch]);
    fputc('\n', replies);
    fflush(replies);
  }
  char line[256];
  for (;;) {
    if (!fgets(line, sizeof line, commands)) return false;
    if (strcmp(line, "trim\n") != 0) break;
    malloc_trim(0);
    fputc('\n', replies);
    fflush(replies);
  }

  *c = (struct bench_case){.rank = rank, .ranks = ranks};
  c->input = buffer(2 * rank);
  c->output = buffer(2 * rank + 1);
  memset(&sample, 0, sizeof sample);
  unsigned collective;
  if (sscanf(line, "time %u %zu %zu %63s %" SCNd64 " %" SCNd64 " %" SCNd64, &collective, &c->count,
             &c->calls, c->algorithm, &sample.warm_up_ns, &sample.timing_ns,
             &sample.lateness_ns) != 7)
    harness_fail("the driver sent an unknown command: %s", line);
  c->collective = collective;
  sample.phase = sample.warm_up_ns > 0 ? WARMING_UP : TIMING;
  set_lengths(c);
  values_prepare(c);
  return true;
}

static bool is_timing_lateness(void) { return sample.lateness_ns > 0 && sample.phase == TIMING; }

static void begin_batch(const struct bench_case *c) {
  values_fill(c, sample.batches_begun++);
  meet(PATIENT);
  if (sample.phase_start == 0) sample.phase_start = now();
  meet(SHARP);
  if (is_timing_lateness()) {
    if (rank == ranks - 1) usleep(sample.lateness_ns / 1000);
    sample.cpu_ns -= read_clock(CLOCK_PROCESS_CPUTIME_ID);
  }
  sample.starts[sample.batches_timed] = now();
}

static void end_batch(const struct bench_case *c) {
  int64_t end = sample.ends[sample.batches_timed] = now();
  if (is_timing_lateness()) sample.cpu_ns += read_clock(CLOCK_PROCESS_CPUTIME_ID);
  if (sample.phase == TIMING) sample.batches_timed++;
  if (rank == 0) {
    int64_t allowed = sample.phase == TIMING ? sample.timing_ns : sample.warm_up_ns;
    bool is_over = end - sample.phase_start >= allowed || sample.batches_timed == MAX_BATCHES;
    arena->next_phase = sample.phase + is_over;
  }
  // No rank checks while another is still timed: they may share a core.
  meet(PATIENT);
  if (sample.phase != arena->next_phase) sample.phase_start = 0;
  sample.phase = arena->next_phase;
  values_check(c, sample.batches_begun - 1);
}

bool harness_next_batch(struct bench_case *c) {
  if (sample.batches_begun > 0) end_batch(c);
  if (sample.phase == DONE) return false;
  begin_batch(c);
  return true;
}

void harness_fail(const char *format, ...) {
  char cause[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(cause, sizeof cause, format, arguments);
  va_end(arguments);
  const char *own = getenv("RANK");
  fprintf(stderr, "rank %s: %s\n", own ? own : "?", cause);
  _exit(1);
}

const char *harness_setting(const char *name) {
  const char *value = getenv(name);
  if (!value) harness_fail("%s is not set: this program is started by `cargo xtask bench`", name);
  return value;
}

void *harness_scratch(void) { return arena->scratch; }

const float *harness_input_of(int other) { return buffer(2 * other); }

void harness_relax(void) {
  if (is_crowded) sched_yield();
}
