// All-reduce on two ranks with no library, no checks and no way to fail: about what the machine can
// do. The argument is `staged`, `shared` or `tcp`, and the algorithm is the bytes in a piece.
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "harness.h"

enum { MAX_PIECE = (512 << 10) / sizeof(float) };

// The first values share a cache line with the turn, so a short message is one transfer.
struct slot {
  _Alignas(128) atomic_size_t turn;
  _Alignas(32) float values[MAX_PIECE];
};

// Each rank has two, used in turn: its peer has read one by the time that it fills the other.
static struct slot (*slots)[2];
_Static_assert(2 * sizeof *slots <= HARNESS_SCRATCH_BYTES, "the slots must fit");
static size_t turn;
static int connection;

static size_t min(size_t a, size_t b) { return a < b ? a : b; }

static void add(float *restrict sum, const float *restrict other, size_t count) {
  for (size_t i = 0; i < count; i++) sum[i] += other[i];
}

// Shows the peer `count` values, and waits for as many of its own.
static const float *swap(int rank, const float *values, size_t count) {
  turn++;
  struct slot *mine = &slots[rank][turn % 2], *theirs = &slots[!rank][turn % 2];
  memcpy(mine->values, values, count * sizeof(float));
  atomic_store_explicit(&mine->turn, turn, memory_order_release);
  while (atomic_load_explicit(&theirs->turn, memory_order_acquire) != turn) harness_relax();
  return theirs->values;
}

// Private buffers, copied through shared slots.
static void staged(const struct bench_case *c, size_t piece) {
  for (size_t at = 0; at < c->count; at += piece) {
    size_t len = min(piece, c->count - at);
    add(c->input + at, swap(c->rank, c->input + at, len), len);
  }
}

// Buffers that the peer reads in place: each rank sums half of a piece and copies the other half.
static void shared(const struct bench_case *c, size_t piece) {
  const float *theirs = harness_input_of(!c->rank);
  swap(c->rank, c->input, 0);
  for (size_t at = 0; at < c->count; at += piece) {
    size_t len = min(piece, c->count - at);
    size_t starts[] = {at, at + len / 2}, lens[] = {len / 2, len - len / 2};
    size_t own = starts[c->rank], other = starts[!c->rank];
    add(c->input + own, theirs + own, lens[c->rank]);
    swap(c->rank, c->input, 0);
    memcpy(c->input + other, theirs + other, lens[!c->rank] * sizeof(float));
  }
  swap(c->rank, c->input, 0);
}

static size_t moved(ssize_t result) {
  if (result > 0) return result;
  if (result == 0 || errno != EAGAIN) harness_fail("the connection broke: %s", strerror(errno));
  harness_relax();
  return 0;
}

// Each rank sends all its values, and adds the peer's to those that have left.
static void tcp(const struct bench_case *c, size_t piece) {
  static float inbox[MAX_PIECE];
  size_t bytes = c->count * sizeof(float), piece_bytes = piece * sizeof(float);
  for (size_t sent = 0, added = 0, held = 0; added < bytes;) {
    size_t wanted = min(piece_bytes, bytes - added);
    if (sent < bytes)
      sent += moved(send(connection, (char *)c->input + sent, min(piece_bytes, bytes - sent),
                         MSG_DONTWAIT));
    if (held < wanted)
      held += moved(recv(connection, (char *)inbox + held, wanted - held, MSG_DONTWAIT));
    if (held == wanted && sent >= added + wanted) {
      add(c->input + added / sizeof(float), inbox, wanted / sizeof(float));
      added += wanted;
      held = 0;
    }
  }
}

static void connect_ranks(void) {
  struct sockaddr_in first = {.sin_family = AF_INET};
  first.sin_port = htons(atoi(harness_setting("MASTER_PORT")));
  inet_pton(AF_INET, harness_setting("MASTER_ADDR"), &first.sin_addr);
  struct sockaddr *address = (struct sockaddr *)&first;
  connection = socket(AF_INET, SOCK_STREAM, 0);
  if (atoi(harness_setting("RANK")) == 0) {
    if (bind(connection, address, sizeof first) != 0 || listen(connection, 1) != 0 ||
        (connection = accept(connection, NULL, NULL)) < 0)
      harness_fail("cannot listen: %s", strerror(errno));
  } else {
    for (int tries = 1; connect(connection, address, sizeof first) != 0; tries++) {
      if (tries == 6000) harness_fail("cannot connect: %s", strerror(errno));
      usleep(10000);
    }
  }
  setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

int main(int argc, char **argv) {
  void (*all_reduce)(const struct bench_case *, size_t) = staged;
  if (argc > 1 && strcmp(argv[1], "shared") == 0) all_reduce = shared;
  if (argc > 1 && strcmp(argv[1], "tcp") == 0) all_reduce = tcp, connect_ranks();
  harness_join("cc " __VERSION__, NULL);
  slots = harness_scratch();

  for (struct bench_case c; harness_next_case(&c);) {
    size_t piece = min(atol(c.algorithm) / sizeof(float), MAX_PIECE);
    slots[c.rank][0].turn = slots[c.rank][1].turn = turn = 0;
    while (harness_next_batch(&c))
      for (size_t i = 0; i < c.calls; i++) all_reduce(&c, piece);
  }
}
