// Hopper's barriers, TMA and wgmma, after fibers.cpp. A copy lands as early as it may, and a multiplication reads its
// operands as late as it may, so a stage that is given back too soon shows as a wrong result.
#include <deque>
#include <map>

struct TensorMap {
  const char* address;
  long long extents[3], strides[2], box_rows;
};

namespace {
struct PhaseBarrier {
  int bytes;
  unsigned char arrivals, pending;
  short parity;
};
struct Multiplication {
  float* sums;
  unsigned long long left, right;
  int width, form;
};
struct Multiplications {
  std::vector<Multiplication> started;
  std::deque<std::vector<Multiplication>> committed;
};
std::map<Thread*, Multiplications> multiplications;

char* shared_of(int rank) { return rank < 0 ? current().shared : shim_shared_of(rank); }
PhaseBarrier& barrier_at(unsigned address, int rank) { return *reinterpret_cast<PhaseBarrier*>(shared_of(rank) + address); }
unsigned swizzled(unsigned address) { return address ^ (address >> 7 & 7) << 4; }

void settle(PhaseBarrier& barrier) {
  progressed = true;
  if (!barrier.pending && !barrier.bytes) barrier.pending = barrier.arrivals, barrier.parity ^= 1;
}

// The 16 elements along the depth of one line of an operand.
void read_line(float* values, unsigned long long descriptor, bool is_transposed, bool is_bfloat16, int line) {
  const unsigned start = (descriptor & 0x3fff) << 4, box = (descriptor >> 16 & 0x3fff) << 4, eight = (descriptor >> 32 & 0x3fff) << 4;
  for (int k = 0; k < 16; ++k) {
    const unsigned offset = is_transposed ? line / 64 * box + line % 64 * 2 + k / 8 * eight + k % 8 * 128
                                          : line / 8 * eight + line % 8 * 128 + k * 2;
    const char* element = current().shared + swizzled(start + offset);
    const unsigned wide = *reinterpret_cast<const unsigned short*>(element) << 16;
    values[k] = is_bfloat16 ? *reinterpret_cast<const float*>(&wide) : *reinterpret_cast<const _Float16*>(element);
  }
}

void run(const Multiplication& m) {
  const int thread = current().number % 128;
  float rows[2][16], column[16];
  for (int half = 0; half < 2; ++half) read_line(rows[half], m.left, m.form & 2, m.form & 1, thread / 32 * 16 + half * 8 + thread % 32 / 4);
  for (int own = 0; own < m.width / 4; ++own) {
    read_line(column, m.right, m.form & 4, m.form & 1, own / 2 * 8 + thread % 4 * 2 + own % 2);
    for (int half = 0; half < 2; ++half) {
      float& sum = m.sums[own / 2 * 4 + half * 2 + own % 2];
      float total = sum;
      for (int k = 0; k < 16; ++k) total += rows[half][k] * column[k];
      sum = total;
    }
  }
}
}  // namespace

extern "C" {
void shim_init_barrier(unsigned address, int arrivals) {
  barrier_at(address, -1) = {0, (unsigned char)arrivals, (unsigned char)arrivals, 0};
}

void shim_arrive(unsigned address, int rank, int expected_bytes) {
  PhaseBarrier& barrier = barrier_at(address, rank);
  if (!barrier.pending) shim_fail("more arrivals than a barrier expects");
  --barrier.pending, barrier.bytes += expected_bytes;
  settle(barrier);
}

void shim_wait_for_phase(unsigned address, int parity) {
  while (barrier_at(address, -1).parity == parity) yield();
  progressed = true;
}

void shim_copy_box(unsigned to, const TensorMap* map, unsigned barrier, int x, int y, int z, bool to_both) {
  if (to % 1024) shim_fail("a box that is not aligned to its swizzle");
  for (int rank = to_both ? 0 : -1; rank < (to_both ? 2 : 0); ++rank) {
    for (int row = 0; row < map->box_rows; ++row)
      for (int column = 0; column < 64; ++column) {
        char* element = shared_of(rank) + swizzled(to + row * 128 + column * 2);
        if (x + column < map->extents[0] && y + row < map->extents[1] && z < map->extents[2])
          memcpy(element, map->address + (x + column) * 2 + (y + row) * map->strides[0] + z * map->strides[1], 2);
        else
          memset(element, 0, 2);
      }
    barrier_at(barrier, rank).bytes -= map->box_rows * 128;
    settle(barrier_at(barrier, rank));
  }
}

void shim_copy_vector(unsigned to, const void* from, int bytes) {
  if (to % 16 || reinterpret_cast<size_t>(from) % 16) shim_fail("misaligned address");
  memset(current().shared + to, 0, 16);
  memcpy(current().shared + to, from, bytes);
}

void shim_multiply(float* sums, unsigned long long left, unsigned long long right, int width, int form) {
  multiplications[shim_thread].started.push_back({sums, left, right, width, form});
}

void shim_commit_multiplications() {
  Multiplications& own = multiplications[shim_thread];
  own.committed.push_back(std::move(own.started));
  own.started.clear();
}

void shim_wait_for_multiplications(int still_running) {
  for (auto& committed = multiplications[shim_thread].committed; committed.size() > still_running; committed.pop_front())
    for (const Multiplication& multiplication : committed.front()) run(multiplication);
}
}
