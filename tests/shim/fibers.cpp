// One fiber for each thread of a cluster. A fiber runs until it has to wait at a barrier, so a missing barrier shows
// as a wrong result, and one that some threads never reach as a deadlock.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

struct Thread {
  struct { unsigned x, y; } index, block, grid;
  char* shared;
};

namespace {
constexpr int kWarp = 32, kStackBytes = 256 << 10, kCanaryBytes = 4096, kMostThreads = 8192;
constexpr char kPoison = char(0xff);  // NaN as any float

struct Barrier {
  int expected = 0, arrived = 0, round = 0;
};
struct Warp : Barrier {
  char offered[2][kWarp * 48];  // gathers take turns at these, so that each needs only one barrier
};
struct Fiber : Thread {
  void* resume[5];
  bool started, finished;
  int number;  // in its block
  Warp* warp;
  Barrier* whole_block;
  int gathers;
};

std::vector<Fiber> fibers;
std::vector<char*> shared_memories;
Barrier cluster;
void* scheduler[5];
void (*kernel)(const void*);
const void* arguments;
const char* failure;
bool progressed;

__attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }
}  // namespace

extern "C" {
Thread* shim_thread;

static Fiber& current() { return *static_cast<Fiber*>(shim_thread); }

__attribute__((noinline)) static void yield() {
  if (!__builtin_setjmp(current().resume)) jump(scheduler);
}

static void wait_at(Barrier& barrier) {
  const int round = barrier.round;
  progressed = true;
  if (++barrier.arrived == barrier.expected) barrier.arrived = 0, ++barrier.round;
  while (barrier.round == round) yield();
}

void shim_fail(const char* message) { failure = message; }
void shim_block_barrier() { wait_at(*current().whole_block); }
void shim_warp_barrier() { wait_at(*current().warp); }
void shim_cluster_barrier() { wait_at(cluster); }

char* shim_shared_of(unsigned rank) {
  if (rank < shared_memories.size()) return shared_memories[rank];
  shim_fail("no such block in the cluster");
  return shared_memories[0];
}

int shim_lane() { return current().number % kWarp; }

void shim_gather_warp(const void* ours, void* everyones, int bytes) {
  Fiber& fiber = current();
  if (fiber.warp->expected != kWarp) shim_fail("a shuffle in a warp that is not full");
  char* offered = fiber.warp->offered[fiber.gathers++ % 2];
  memcpy(offered + shim_lane() * bytes, ours, bytes);
  wait_at(*fiber.warp);
  memcpy(everyones, offered, kWarp * bytes);
}

static void run_fiber() {
  kernel(arguments);
  current().finished = progressed = true;
  jump(scheduler);
}

__attribute__((noinline)) static void resume(Fiber& fiber) {
  static char* stacks = static_cast<char*>(malloc(size_t(kStackBytes) * kMostThreads));
  static ucontext_t context;
  static int initialized = getcontext(&context);
  shim_thread = &fiber;
  if (__builtin_setjmp(scheduler)) return;
  if (fiber.started) jump(fiber.resume);
  fiber.started = true;
  context.uc_stack = {stacks + size_t(kStackBytes) * (&fiber - fibers.data()), 0, kStackBytes};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

// Returns null, or what went wrong.
const char* shim_launch(void (*entry)(const void*), const void* packed, int blocks, int x, int y, int cluster_size,
                        int shared_bytes, int most_shared_bytes) {
  const int threads = x * y, warps = (threads + kWarp - 1) / kWarp;
  if (blocks < 1 || threads < 1 || threads > 1024 || blocks % cluster_size || shared_bytes > most_shared_bytes)
    return "invalid launch configuration";
  kernel = entry, arguments = packed, failure = nullptr;
  const int padded = (shared_bytes + kCanaryBytes + 15) / 16 * 16;
  std::vector<long double> storage(size_t(padded) / 16 * cluster_size);
  for (int first = 0; first < blocks && !failure; first += cluster_size) {
    memset(storage.data(), kPoison, size_t(padded) * cluster_size);
    std::vector<Warp> warp_barriers(warps * cluster_size);
    std::vector<Barrier> block_barriers(cluster_size, {threads});
    cluster = {threads * cluster_size};
    fibers.assign(threads * cluster_size, {});
    shared_memories.clear();
    for (int rank = 0; rank < cluster_size; ++rank) {
      shared_memories.push_back(reinterpret_cast<char*>(storage.data()) + size_t(padded) * rank);
      for (int number = 0; number < threads; ++number) {
        Fiber& fiber = fibers[rank * threads + number];
        fiber.index = {unsigned(number % x), unsigned(number / x)};
        fiber.block = {unsigned(first + rank), 0}, fiber.grid = {unsigned(blocks), 1};
        fiber.shared = shared_memories[rank], fiber.number = number, fiber.whole_block = &block_barriers[rank];
        fiber.warp = &warp_barriers[rank * warps + number / kWarp];
        ++fiber.warp->expected;
      }
    }
    const bool backwards = first / cluster_size % 2;  // so that no order can be relied on
    do {
      progressed = false;
      for (size_t turn = 0; turn < fibers.size(); ++turn) {
        Fiber& fiber = fibers[backwards ? fibers.size() - 1 - turn : turn];
        if (!fiber.finished) resume(fiber);
      }
    } while (progressed);
    if (!std::all_of(fibers.begin(), fibers.end(), [](const Fiber& fiber) { return fiber.finished; })) return "deadlock";
    for (char* shared : shared_memories)
      if (std::count(shared + shared_bytes, shared + padded, kPoison) != padded - shared_bytes) return "shared memory overrun";
  }
  return failure;
}
}
