// The main loop of a large product. Blocks stay until all tiles are done, and each has three warpgroups of 128 threads.
// The last *feeds* a ring of stages in shared memory, each with 64 positions of the depth of both operands. The first
// two multiply the stages, and then run the generated epilogue. If they take turns, each has tiles of its own, and its
// epilogue runs under the other's multiplications. `Shape` is the schedule, as constants.
#define UNROLL _Pragma("unroll")

template <class Arguments, int N>
struct WithMaps {
  TensorMap maps[N];  // of each right operand, and then of the left
  Arguments arguments;
};

struct Problem {
  int matrices, rows, columns, depth;  // with groups, `matrices` counts those
  const int* ends;                     // of the groups' rows
};

struct Tile {
  int matrix, piece, row, column;
  int end;  // of the rows that belong to its matrix
};

__device__ inline int ceil_div(int dividend, int divisor) { return (dividend + divisor - 1) / divisor; }

// Numbers the tiles. Both blocks of a cluster have the same number, for two tiles that share an operand.
template <class Shape>
struct Tiles {
  static constexpr int tall = Shape::rows * (Shape::shares_right ? 2 : 1);
  static constexpr int wide = Shape::columns * (Shape::shares_left ? 2 : 1);
  static constexpr int strip = 2048 / tall;  // tiles down, before moving across, so that those in flight meet in L2
  const Problem problem;
  int group = -1, first = 0, start = 0, end = 0;  // the latest group that was reached: its first tile, and its rows

  // Says whether there is such a tile. Numbers may only go up.
  __device__ bool find(int number, Tile& tile) {
    const int across = ceil_div(problem.columns, wide);
    int down;
    if constexpr (Shape::is_grouped) {
      // The rows after the last end make one more group, whose right operand is zeros.
      while (down = ceil_div(end - start, tall), number >= first + down * across) {
        if (group >= problem.matrices) return false;
        first += down * across, start = end, ++group;
        end = group < problem.matrices ? minimum(maximum(problem.ends[group], start), problem.rows) : problem.rows;
      }
      number -= first;
      tile = {group, 0, start, 0, end};
    } else {
      down = ceil_div(problem.rows, tall);
      const int part = number / (down * across);
      if (part >= problem.matrices * Shape::pieces) return false;
      number -= part * down * across;
      tile = {part / Shape::pieces, part % Shape::pieces, 0, 0, problem.rows};
    }
    const int top = number / (strip * across) * strip, height = minimum(down - top, strip);
    number -= top * across;
    tile.row += (top + number % height) * tall + (Shape::shares_right ? blockIdx.x % 2 * Shape::rows : 0);
    tile.column = number / height * wide + (Shape::shares_left ? blockIdx.x % 2 * Shape::columns : 0);
    return true;
  }
};

template <class Shape>
struct Pipeline {
  static constexpr int cluster = Shape::shares_left || Shape::shares_right ? 2 : 1;
  static constexpr int width = Shape::columns * Shape::rights, bands = Shape::rows / (Shape::takes_turns ? 64 : 128);
  static constexpr int left_bytes = Shape::rows * 128, stage_bytes = left_bytes + width * 128;
  static constexpr int feeder_registers = Shape::is_gathered ? 56 : 40;
  using Sums = float[bands][width / 2];

  Tiles<Shape> tiles;
  const int steps = ceil_div(tiles.problem.depth, 64 * Shape::pieces);
  const int warpgroup = __shfl_sync(0xffffffffu, threadIdx.x / 128, 0);  // so the compiler knows that a warp agrees
  const u32 stages = shared_address(shared_memory);
  int turn = Shape::takes_turns ? warpgroup % 2 : 0;  // how many of this block's tiles come before the current one

  __device__ u32 filled(int stage) const { return stages + Shape::barriers_at + 8 * stage; }
  __device__ u32 emptied(int stage) const { return filled(Shape::stages + stage); }
  __device__ u32 may_start(int which_warpgroup) const { return filled(2 * Shape::stages + which_warpgroup); }
  __device__ bool find(Tile& tile) { return tiles.find(blockIdx.x / cluster + turn * (gridDim.x / cluster), tile); }
  __device__ void move_on() { turn += Shape::takes_turns && warpgroup < 2 ? 2 : 1; }

  __device__ void start() {
    if (threadIdx.x < Shape::stages) {
      init_barrier(filled(threadIdx.x), Shape::is_gathered ? 129 : 1);
      init_barrier(emptied(threadIdx.x), cluster * (Shape::takes_turns ? 4 : 8));
      if (threadIdx.x < 2) init_barrier(may_start(threadIdx.x), 4);
      publish_barriers();
    }
    if constexpr (cluster > 1) meet_other_block();
    else __syncthreads();
  }

  // A block must not end while the other may still arrive at its barriers.
  __device__ void meet_other_block() const {
    if constexpr (cluster > 1) __syncwarp(), cluster_arrive_relaxed(), cluster_wait();
  }

  // `start_of_row` gives a pointer, and is called only if the left operand is gathered.
  template <class StartOfRow>
  __device__ void feed(const TensorMap* maps, StartOfRow start_of_row) {
    lower_registers_to<feeder_registers>();
    const int thread = threadIdx.x % 128;
    if (thread == 0) LANES(Shape::rights + !Shape::is_gathered) prefetch_map(maps[l]);
    wait_for_previous_kernel();
    release_next_kernel();
    if (thread > 0 && !Shape::is_gathered) return;
    int stage = 0, parity = 1;
    for (Tile tile; find(tile); move_on()) {
      const u16* rows[Shape::rows / 16];
      if constexpr (Shape::is_gathered)
        LANES(Shape::rows / 16) rows[l] = start_of_row(minimum(tile.row + 16 * l + thread / 8, tile.end - 1));
      _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
        const int depth = (tile.piece * steps + step) * 64;
        wait_for_phase(emptied(stage), parity);
        if (thread == 0) copy_boxes(maps, tile, depth, stage);
        if constexpr (Shape::is_gathered) gather(rows, depth, stage);
        if (++stage == Shape::stages) stage = 0, parity ^= 1;
      }
    }
  }

  __device__ void copy_boxes(const TensorMap* maps, const Tile& tile, int depth, int stage) const {
    const u32 left = stages + stage * stage_bytes, barrier = filled(stage);
    arrive_expecting(barrier, stage_bytes - (Shape::is_gathered ? left_bytes : 0));
    if constexpr (!Shape::is_gathered)
      copy_lines<Shape::rows, Shape::left_is_transposed, Shape::shares_left>(
          left, maps[Shape::rights], barrier, tile.row, depth, Shape::left_has_batch ? tile.matrix : 0);
    LANES(Shape::rights)
      copy_lines<Shape::columns, Shape::right_is_transposed, Shape::shares_right>(
          left + left_bytes + l * Shape::columns * 128, maps[l], barrier, tile.column, depth,
          Shape::right_has_batch ? tile.matrix : 0);
  }

  // A box is 128 bytes wide. Of an operand that a cluster shares, each block copies half of every box for both.
  template <int Lines, bool IsTransposed, bool IsShared>
  __device__ static void copy_lines(u32 to, const TensorMap& map, u32 barrier, int line, int depth, int matrix) {
    const int skipped = IsShared ? blockIdx.x % 2 * (IsTransposed ? 32 : Lines / 2) : 0;
    if constexpr (IsTransposed)
      LANES(Lines / 64) copy_box<IsShared>(to + (64 * l + skipped) * 128, map, barrier, line + 64 * l, depth + skipped, matrix);
    else
      copy_box<IsShared>(to + skipped * 128, map, barrier, depth, line + skipped, matrix);
  }

  // TMA cannot gather, so eight threads copy each row, and swizzle its vectors as TMA would.
  __device__ void gather(const u16* const* rows, int depth, int stage) const {
    const int row = threadIdx.x % 128 / 8, vector = threadIdx.x % 8, at = depth + 8 * vector;
    const int bytes = 2 * minimum(maximum(tiles.problem.depth - at, 0), 8);
    const u32 to = stages + stage * stage_bytes + row * 128 + (vector ^ row % 8) * 16;
    LANES(Shape::rows / 16) copy_vector(to + l * 16 * 128, rows[l] + (bytes ? at : 0), bytes);
    arrive_after_vectors(filled(stage));
  }

  __device__ void prepare_to_multiply() const {
    raise_registers_to<(504 - feeder_registers) / 2>();
    wait_for_previous_kernel();
    release_next_kernel();
  }

  // The first of this warpgroup's rows in a tile.
  __device__ int own_rows() const { return Shape::takes_turns ? 0 : warpgroup * bands * 64; }

  // Tells the tensor cores of the 128-byte swizzle, with eight rows every 1,024 bytes and a box every 8,192.
  __device__ static u64 descriptor(u32 address) { return (address & 0x3ffff) >> 4 | 512ull << 16 | 64ull << 32 | 1ull << 62; }

  __device__ void multiply(Sums& sums) const {
    constexpr int left_step = Shape::left_is_transposed ? 128 : 2, right_step = Shape::right_is_transposed ? 128 : 2;
    const u32 position = u32(turn) % (2 * Shape::stages) * steps;  // in two rounds of the ring
    int stage = position % Shape::stages, parity = position / Shape::stages % 2, previous = 0;
    UNROLL for (int band = 0; band < bands; ++band) LANES(width / 2) sums[band][l] = 0, pin(sums[band][l]);
    if (Shape::takes_turns && turn > 0) wait_for_phase(may_start(warpgroup), (turn - 1) / 2 % 2);
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
      const u64 left = descriptor(stages + stage * stage_bytes + own_rows() * 128);
      const u64 right = descriptor(stages + stage * stage_bytes + left_bytes);
      wait_for_phase(filled(stage), parity);
      if constexpr (Shape::is_gathered) show_vectors_to_tensor_cores();
      begin_multiplications();
      UNROLL for (int part = 0; part < 4; ++part) LANES(bands)
        start_multiplication<Shape::is_bfloat16, width, Shape::left_is_transposed, Shape::right_is_transposed>(
            sums[l], left + 512 * l + left_step * part, right + right_step * part);
      commit_multiplications();
      wait_for_multiplications<1>();
      if (step > 0) release(previous);
      previous = stage;
      if (++stage == Shape::stages) stage = 0, parity ^= 1;
    }
    if (Shape::takes_turns && threadIdx.x % 32 == 0) arrive(may_start(1 - warpgroup));
    wait_for_multiplications<0>();
    UNROLL for (int band = 0; band < bands; ++band) LANES(width / 2) pin(sums[band][l]);
    release(previous);
  }

  __device__ void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if constexpr (cluster > 1) {
      if (lane < cluster) arrive_in_block(emptied(stage), lane);
    } else if (lane == 0) {
      arrive(emptied(stage));
    }
  }
};

// The thread's number, found anew: what depends on it would otherwise hold registers all through the main loop.
__device__ inline int thread_from_here() {
  int thread = threadIdx.x;
  pin(thread);
  return thread;
}
