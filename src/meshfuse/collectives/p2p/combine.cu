// Reduces the inboxes of this rank's window, in rank order. kernels.py defines the constants, the operations and
// ELEMENT, and mirrors Operands. Memory bounds the speed, so the operation can be an argument at no cost.

using u64 = unsigned long long;

struct Operands {
  const char* window;
  const char* own;  // this rank's part, which need not be in its inbox
  char* target;
  u64 nbytes;
  u64 rank, size;
  u64 op;
};

// An element type says how a value is stored, and how it is held while ranks are combined.
template <class StoredType, class WideType>
struct Plain {
  using Stored = StoredType;
  using Wide = WideType;
  static Wide widen(Stored value) { return value; }
  static Stored narrow(Wide value) { return Stored(value); }
};

struct Half {
  using Stored = unsigned short;
  using Wide = float;
  static float widen(Stored bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static Stored narrow(float value) {
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

struct BFloat16 {
  using Stored = unsigned short;
  using Wide = float;
  static float widen(Stored bits) { return __uint_as_float(unsigned(bits) << 16); }
  static Stored narrow(float value) {
    Stored bits;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

using Element = ELEMENT;
using Stored = Element::Stored;
using Wide = Element::Wide;

template <class T>
inline T accumulate(u64 op, T total, T term) {
  const bool is_nan = term != term;
  if (op == OP_MIN) return term < total || is_nan ? term : total;
  if (op == OP_MAX) return term > total || is_nan ? term : total;
  if constexpr (IS_FLOAT) {
    return op == OP_PRODUCT ? total * term : total + term;
  } else {
    const u64 a = total, b = term;  // unsigned, so that overflow wraps
    if (op == OP_BAND) return a & b;
    if (op == OP_BOR) return a | b;
    if (op == OP_BXOR) return a ^ b;
    return op == OP_PRODUCT ? a * b : a + b;
  }
}

template <int LANES>
struct alignas(LANES * sizeof(Stored)) Pack {
  Stored lanes[LANES];
};

template <int LANES>
inline void combine_range(const Operands& operands, u64 start, u64 end) {
  using Values = Pack<LANES>;
  const u64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (u64 offset = start + thread * sizeof(Values); offset < end; offset += threads * sizeof(Values)) {
    Wide totals[LANES] = {};
    for (u64 rank = 0; rank < operands.size; ++rank) {
      const char* source = rank == operands.rank ? operands.own : operands.window + FIRST_INBOX + rank * INBOX_BYTES;
      const Values terms = *reinterpret_cast<const Values*>(source + offset);
#pragma unroll
      for (int lane = 0; lane < LANES; ++lane) {
        const Wide term = Element::widen(terms.lanes[lane]);
        totals[lane] = rank == 0 ? term : accumulate(operands.op, totals[lane], term);
      }
    }
    Values results;
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      results.lanes[lane] = Element::narrow(operands.op == OP_AVG ? totals[lane] / Wide(operands.size) : totals[lane]);
    }
    *reinterpret_cast<Values*>(operands.target + offset) = results;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) combine(const Operands operands) {
  const bool is_broken = *reinterpret_cast<const u64*>(operands.window);
  if (is_broken) {  // write all ones, a NaN, so that an unreduced value cannot pass
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < operands.nbytes; i += gridDim.x * blockDim.x) {
      operands.target[i] = char(0xFF);
    }
    return;
  }
  const bool is_aligned = (reinterpret_cast<u64>(operands.own) | reinterpret_cast<u64>(operands.target)) % 16 == 0;
  const u64 vector_end = is_aligned ? operands.nbytes / 16 * 16 : 0;
  combine_range<16 / sizeof(Stored)>(operands, 0, vector_end);
  combine_range<1>(operands, vector_end, operands.nbytes);
}
