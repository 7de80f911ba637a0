// Collectives on two ranks with no library, no checks and no way to fail: about what the machine can
// do if each rank hears from the other. The argument is `staged`, `shared` (for all-reduce) or `tcp`,
// and the algorithm is the bytes in a piece.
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

// On two ranks every collective sends `len` values or none, takes in as many or none, and may first
// copy as many of its own.
struct exchange {
  size_t len;
  const float *sent, *own;
  float *received, *own_place;
  bool adds;
};

static struct exchange exchange_of(const struct bench_case *c) {
  float *in = c->input, *out = c->output;
  size_t block = c->block, own = c->rank * block, other = block - own;
  switch (c->collective) {
    case ALL_REDUCE:
      return (struct exchange){c->count, .sent = in, .received = in, .adds = true};
    case BROADCAST:
      return (struct exchange){c->count, .sent = c->rank ? NULL : in, .received = c->rank ? in : NULL};
    case REDUCE:
      return (struct exchange){c->count, c->rank ? in : NULL, NULL, c->rank ? NULL : in, NULL, true};
    case ALL_GATHER:
      return (struct exchange){block, in, in, out + other, out + own};
    case REDUCE_SCATTER:
      return (struct exchange){block, in + other, in + own, out, out, true};
    case ALL_TO_ALL:
      return (struct exchange){block, in + other, in + own, out + other, out + own};
    case GATHER:
      return c->rank ? (struct exchange){block, in} : (struct exchange){block, NULL, in, out + block, out};
    case SCATTER:
      return c->rank ? (struct exchange){block, .received = out}
                     : (struct exchange){block, in + block, in, NULL, out};
    default:
      return (struct exchange){0};
  }
}

static void copy_own(const struct exchange *e, size_t at, size_t len) {
  if (e->own) memcpy(e->own_place + at, e->own + at, len * sizeof(float));
}

static void show(int rank, const float *values, size_t count) {
  struct slot *mine = &slots[rank][++turn % 2];
  if (count > 0) memcpy(mine->values, values, count * sizeof(float));
  atomic_store_explicit(&mine->turn, turn, memory_order_release);
}

// Waits for what the peer shows in this turn.
static const float *look(int rank) {
  struct slot *theirs = &slots[!rank][turn % 2];
  while (atomic_load_explicit(&theirs->turn, memory_order_acquire) != turn) harness_relax();
  return theirs->values;
}

static void meet(int rank) {
  show(rank, NULL, 0);
  look(rank);
}

// Private buffers, copied through shared slots.
static void staged(const struct bench_case *c, size_t piece) {
  struct exchange e = exchange_of(c);
  if (e.len == 0) meet(c->rank);
  for (size_t at = 0; at < e.len; at += piece) {
    size_t len = min(piece, e.len - at);
    show(c->rank, e.sent ? e.sent + at : NULL, e.sent ? len : 0);
    copy_own(&e, at, len);
    const float *theirs = look(c->rank);
    if (e.received && e.adds) add(e.received + at, theirs, len);
    if (e.received && !e.adds) memcpy(e.received + at, theirs, len * sizeof(float));
  }
}

// Buffers that the peer reads in place: each rank sums half of a piece and copies the other half.
static void shared(const struct bench_case *c, size_t piece) {
  const float *theirs = harness_input_of(!c->rank);
  meet(c->rank);
  for (size_t at = 0; at < c->count; at += piece) {
    size_t len = min(piece, c->count - at);
    size_t starts[] = {at, at + len / 2}, lens[] = {len / 2, len - len / 2};
    size_t own = starts[c->rank], other = starts[!c->rank];
    add(c->input + own, theirs + own, lens[c->rank]);
    meet(c->rank);
    memcpy(c->input + other, theirs + other, lens[!c->rank] * sizeof(float));
  }
  meet(c->rank);
}

static size_t moved(ssize_t result) {
  if (result > 0) return result;
  if (result == 0 || errno != EAGAIN) harness_fail("the connection broke: %s", strerror(errno));
  harness_relax();
  return 0;
}

// A rank with no values for the other sends one byte. A sum waits until what it overwrites has left.
static void tcp(const struct bench_case *c, size_t piece) {
  static float inbox[MAX_PIECE];
  static char token;
  struct exchange e = exchange_of(c);
  size_t bytes = e.len * sizeof(float), piece_bytes = piece * sizeof(float);
  size_t to_send = e.sent ? bytes : 1, to_take = e.received ? bytes : 1, copied = 0;
  const char *source = e.sent ? (const char *)e.sent : &token;
  bool adds = e.adds && e.received;
  for (size_t sent = 0, taken = 0, held = 0; sent < to_send || taken < to_take || copied < e.len;) {
    if (sent < to_send)
      sent += moved(send(connection, source + sent, min(piece_bytes, to_send - sent), MSG_DONTWAIT));
    size_t len = min(piece, e.len - copied), wanted = min(piece_bytes, to_take - taken);
    copy_own(&e, copied, len);
    copied += len;
    char *place = adds ? (char *)inbox : e.received ? (char *)e.received + taken : &token;
    if (held < wanted) held += moved(recv(connection, place + held, wanted - held, MSG_DONTWAIT));
    if (held == wanted && (e.sent != e.received || !adds || sent >= taken + wanted)) {
      if (adds) add(e.received + taken / sizeof(float), inbox, wanted / sizeof(float));
      taken += wanted;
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
  void (*collective)(const struct bench_case *, size_t) = staged;
  if (argc > 1 && strcmp(argv[1], "shared") == 0) collective = shared;
  if (argc > 1 && strcmp(argv[1], "tcp") == 0) collective = tcp, connect_ranks();
  harness_join("cc " __VERSION__, NULL);
  slots = harness_scratch();

  for (struct bench_case c; harness_next_case(&c);) {
    size_t piece = min(atol(c.algorithm) / sizeof(float), MAX_PIECE);
    slots[c.rank][0].turn = slots[c.rank][1].turn = turn = 0;
    while (harness_next_batch(&c))
      for (size_t i = 0; i < c.calls; i++) collective(&c, piece);
  }
}
