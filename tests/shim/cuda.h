// Stands in for the CUDA language and for hardware.cuh. The threads behind it are in fibers.cpp.
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct Thread {
  struct { unsigned x, y; } index, block, grid;
  char* shared;
};
extern "C" {
extern Thread* shim_thread;
void shim_block_barrier();
void shim_warp_barrier();
void shim_cluster_barrier();
void shim_gather_warp(const void* ours, void* everyones, int bytes);
int shim_lane();
char* shim_shared_of(unsigned rank);
void shim_fail(const char* message);
// What -fsanitize=alignment calls. The GPU faults on a misaligned vector.
__attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void*, void*) { shim_fail("misaligned address"); }

#define UNARY(name) float name##f(float); double name(double);
#define BINARY(name) float name##f(float, float); double name(double, double);
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1)
UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(tanh) UNARY(erf) UNARY(erfc) UNARY(sin) UNARY(cos) UNARY(tan)
UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(asinh) UNARY(acosh) UNARY(atanh) UNARY(lgamma)
BINARY(copysign) BINARY(fmod) BINARY(atan2) BINARY(hypot) BINARY(nextafter) BINARY(pow)
float fmaf(float, float, float);
float fminf(float, float);
double fma(double, double, double);
}
inline float rsqrtf(float x) { return 1 / sqrt(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

#define threadIdx (shim_thread->index)
#define blockIdx (shim_thread->block)
#define gridDim (shim_thread->grid)
#define shared_memory (shim_thread->shared)
#define __syncthreads shim_block_barrier
#define __syncwarp shim_warp_barrier
#define assert(condition) ((condition) ? void() : shim_fail("device-side assert: " #condition))

template <class To, class From>
To shim_bits(From from) {
  To to = {};
  __builtin_memcpy(&to, &from, sizeof from < sizeof to ? sizeof from : sizeof to);
  return to;
}
template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  T values[32];
  shim_gather_warp(&value, values, sizeof value);
  return values[lane];
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) { return __shfl_sync(mask, value, shim_lane() ^ distance); }
inline bool __any_sync(unsigned, bool condition) {
  bool conditions[32];
  shim_gather_warp(&condition, conditions, 1);
  return __builtin_memchr(conditions, true, 32);
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int place = 0; place < 4; ++place) result |= (bytes >> (selector >> 4 * place & 7) * 8 & 0xff) << 8 * place;
  return result;
}
inline unsigned and_then_xor(unsigned a, unsigned mask, unsigned flip) { return a & mask ^ flip; }
template <int N>
void read_words_once(unsigned* words, const void* address) {
  if ((unsigned long long)address % (4 * N)) shim_fail("misaligned address");
  __builtin_memcpy(words, address, 4 * N);
}
template <class T>
void atomic_add(T* place, T value) { *place += value; }
template <class T>
void atomic_maximum(T* place, T value) { *place = value > *place ? value : *place; }
template <class T>
void atomic_minimum(T* place, T value) { *place = value < *place ? value : *place; }
inline void release_next_kernel() {}
inline void cluster_arrive() {}
inline void cluster_wait() { shim_cluster_barrier(); }
template <class T>
T read_from_block(T* address, unsigned rank) {
  return *(T*)(shim_shared_of(rank) + ((char*)address - shared_memory));
}
inline void wait_for_previous_kernel() {}
inline int opaque(int x) { return x; }
inline void prefetch(const void*) {}

inline float maximum(float a, float b) { return b > a || b != b ? b : a; }
inline float minimum(float a, float b) { return b < a || b != b ? b : a; }
inline float shim_flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float rough_exp(float x) { return shim_flushed(exp2f(x * 1.44269504f)); }
inline float rough_reciprocal(float x) { return shim_flushed(1 / shim_flushed(x)); }

inline float widen_f16(unsigned short bits) { return shim_bits<_Float16>(bits); }
inline float shim_widen_bf16(unsigned short bits) { return shim_bits<float>(unsigned(bits) << 16); }
inline unsigned shim_narrow_f16(float x) { return shim_bits<unsigned short>(_Float16(x)); }
inline unsigned shim_narrow_bf16(float x) {
  const unsigned bits = shim_bits<unsigned>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline unsigned char shim_saturating(float x, int mantissa, int lowest_exponent, float largest) {
  if (x != x) return 0x7f;
  const float size = minimum(fabsf(x), largest);
  const int exponent = maximum(float(int(shim_bits<unsigned>(size) >> 23) - 127), float(lowest_exponent));
  const int steps = rintf(size * exp2f(mantissa - exponent));
  return (shim_bits<unsigned>(x) >> 31 << 7) | (((exponent - lowest_exponent) << mantissa) + steps);
}
inline unsigned char saturating_float8_e4m3fn(float x) { return shim_saturating(x, 3, -6, 448); }
inline unsigned char saturating_float8_e5m2(float x) { return shim_saturating(x, 2, -14, 57344); }
inline unsigned widen_e4m3fn_x2(unsigned short pair) {
  const auto widen = [](unsigned bits) {
    const float scaled = widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    return (bits & 0x7f) == 0x7f ? 0x7fff : shim_narrow_f16(scaled * 256);
  };
  return widen(pair & 0xff) | widen(pair >> 8) << 16;
}
// mma.sync.m16n8k16. A thread's words are four of the left tile and two of the right.
inline void shim_mma(float* sums, const unsigned (&ours)[6], float (*widen)(unsigned short)) {
  float wide[12], all[32][12];
  for (int half = 0; half < 12; ++half) wide[half] = widen(ours[half / 2] >> half % 2 * 16);
  shim_gather_warp(wide, all, sizeof wide);
  const int line = shim_lane() / 4, quarter = shim_lane() % 4;
  for (int sum = 0; sum < 4; ++sum)
    for (int k = 0; k < 16; ++k) {
      const float left = all[line * 4 + k % 8 / 2][k / 8 * 4 + sum / 2 * 2 + k % 2];
      sums[sum] += left * all[(quarter * 2 + sum % 2) * 4 + k % 8 / 2][8 + k / 8 * 2 + k % 2];
    }
}
#define PAIRS(type, widen)                                                                                      \
  inline unsigned pack_##type(float low, float high) { return shim_narrow_##type(low) | shim_narrow_##type(high) << 16; } \
  inline void mma_##type(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1) { \
    shim_mma(c, {a0, a1, a2, a3, b0, b1}, widen);                                                               \
  }                                                                                                             \
  inline unsigned fma_##type##x2(unsigned a, unsigned b, unsigned c) {                                          \
    return pack_##type(fmaf(widen(a), widen(b), widen(c)), fmaf(widen(a >> 16), widen(b >> 16), widen(c >> 16))); \
  }                                                                                                             \
  inline unsigned maximum_##type##x2(unsigned a, unsigned b) {                                                  \
    return pack_##type(maximum(widen(a), widen(b)), maximum(widen(a >> 16), widen(b >> 16)));                   \
  }                                                                                                             \
  inline unsigned minimum_##type##x2(unsigned a, unsigned b) {                                                  \
    return pack_##type(minimum(widen(a), widen(b)), minimum(widen(a >> 16), widen(b >> 16)));                   \
  }
PAIRS(f16, widen_f16)
PAIRS(bf16, shim_widen_bf16)
