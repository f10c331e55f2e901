using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i8 = signed char;
using i16 = short;
using i64 = long long;

#define LANES(n) _Pragma("unroll") for (int l = 0; l < n; ++l)

// N elements that move in as few accesses as they can.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vec {
  T lane[N];
  __device__ T operator[](int l) const { return lane[l]; }
  __device__ void set(int l, T value) { lane[l] = value; }
};

// Any byte but 0 is true, and a view of other data may hold any. A C++ bool may only be 0 or 1, so memory is u8.
template <int N>
__device__ inline Vec<bool, N> as_bools(Vec<u8, N> bytes) {
  Vec<bool, N> bools;
  LANES(N) bools.set(l, bytes[l] != 0);
  return bools;
}

// A vector of 16-bit floats, which stay two to a register.
template <int N>
struct alignas(N < 8 ? 2 * N : 16) Halves {
  u32 pair[N / 2];
  __device__ u16 operator[](int l) const { return l % 2 ? pair[l / 2] >> 16 : pair[l / 2]; }
  __device__ void set(int l, u16 value) { pair[l / 2] = l % 2 ? pair[l / 2] | u32(value) << 16 : value; }
};

template <class Vector, int N>
__device__ inline void transpose(Vector (&tile)[N]) {
  Vector flipped[N];
  _Pragma("unroll") for (int line = 0; line < N; ++line) LANES(N) flipped[line].set(l, tile[l][line]);
  LANES(N) tile[l] = flipped[l];
}

template <class To, class From>
__device__ inline To bit_cast(From from) {
  union {
    From from;
    To to;
  } both = {from};
  return both.to;
}

__device__ inline u32 both_halves(u16 bits) { return bits * 0x10001u; }
__device__ inline float widen_bf16(u16 bits) { return bit_cast<float>(u32(bits) << 16); }
__device__ inline float widen_bf16(u32 pair, int l) { return bit_cast<float>(l % 2 ? pair & 0xffff0000u : pair << 16); }
__device__ inline float widen_f16(u32 pair, int l) { return widen_f16(u16(l % 2 ? pair >> 16 : pair)); }

// A product with 1, or a sum with -0, is exact. So each of these rounds once, like the plain operation.
__device__ inline u32 add_bf16x2(u32 a, u32 b) { return fma_bf16x2(a, 0x3f803f80u, b); }
__device__ inline u32 sub_bf16x2(u32 a, u32 b) { return fma_bf16x2(b, 0xbf80bf80u, a); }
__device__ inline u32 mul_bf16x2(u32 a, u32 b) { return fma_bf16x2(a, b, 0x80008000u); }
__device__ inline u32 add_f16x2(u32 a, u32 b) { return fma_f16x2(a, 0x3c003c00u, b); }
__device__ inline u32 sub_f16x2(u32 a, u32 b) { return fma_f16x2(b, 0xbc00bc00u, a); }
__device__ inline u32 mul_f16x2(u32 a, u32 b) { return fma_f16x2(a, b, 0x80008000u); }

template <class T>
__device__ inline T maximum(T a, T b) { return b > a || b != b ? b : a; }
template <class T>
__device__ inline T minimum(T a, T b) { return b < a || b != b ? b : a; }

// The hardware's guess, and one step of Newton's method. A quarter of x has a reciprocal that is not flushed to zero.
// For an infinite x the guess is right and its error is NaN, which `fminf` drops.
__device__ inline float reciprocal_from_one(float x) {
  const float quarter = 0.25f * x, guess = rough_reciprocal(quarter);
  return 0.25f * fmaf(guess, fminf(fmaf(-quarter, guess, 1), 1), guess);
}

// IEEE quotients by one divisor, for half the instructions. A product with the rounded reciprocal, corrected once by its
// exact remainder, is rounded correctly (Brisebarre, Muller and Raina, 2004), unless a step overflows or underflows.
template <int N>
__device__ inline Vec<float, N> divide_all(Vec<float, N> dividends, float divisor) {
  const float reciprocal = 1 / divisor, size = fabsf(divisor);
  Vec<float, N> quotients;
  float largest = 0;
  u32 least = ~0u;  // twice the bits of a magnitude, less one, so that a zero does not count
  LANES(N) {
    const float guess = dividends[l] * reciprocal;
    quotients.set(l, copysignf(fmaf(fmaf(-divisor, guess, dividends[l]), reciprocal, guess), guess));
    largest = maximum(largest, fabsf(dividends[l]));
    least = minimum(least, 2 * bit_cast<u32>(dividends[l]) - 1);
  }
  const bool is_safe = size > 0x1p-100f && size < 0x1p100f && largest < minimum(size * 0x1p120f, 0x1p120f) &&
                       least >= 2 * bit_cast<u32>(maximum(size * 0x1p-100f, 0x1p-100f));
  if (__builtin_expect(!is_safe, 0)) LANES(N) quotients.set(l, dividends[l] / divisor);
  return quotients;
}

template <class T>
__device__ inline auto as_unsigned(T x) {
  if constexpr (sizeof(T) == 8) return u64(x);
  else return u32(x);
}

template <class T>
__device__ inline T shuffle_xor(T value, int distance) { return T(__shfl_xor_sync(0xffffffffu, +value, distance)); }

// The arguments of up to N launches, whose blocks follow one another in a single grid.
template <class Arguments, int N>
struct Batch {
  u32 first_block[N + N % 2];
  Arguments each[N];
  __device__ int member_of(u32 block) const {
    int low = 0;
    for (int count = N; count > 1; count -= count / 2) low += first_block[low + count / 2] <= block ? count / 2 : 0;
    return low;
  }
};

__device__ inline i64 philox(i64 seed, i64 counter, i64 word) {
  u32 a = counter, b = u64(counter) >> 32, c = 0, d = 0, low_key = seed, high_key = u64(seed) >> 32;
  LANES(10) {
    const u64 first = u64(a) * 0xd2511f53u, second = u64(c) * 0xcd9e8d57u;
    a = u32(second >> 32) ^ b ^ low_key, b = second, c = u32(first >> 32) ^ d ^ high_key, d = first;
    low_key += 0x9e3779b9u, high_key += 0xbb67ae85u;
  }
  return word == 0 ? a : word == 1 ? b : word == 2 ? c : d;
}
