// The inline PTX that any kernel may use. Two 16-bit floats travel together in one 32-bit word.
#define PTX_PAIR(name, instruction)                                    \
  __device__ inline unsigned name(unsigned a, unsigned b) {            \
    unsigned r;                                                        \
    asm(instruction " %0, %1, %2;" : "=r"(r) : "r"(a), "r"(b));        \
    return r;                                                          \
  }
PTX_PAIR(maximum_bf16x2, "max.NaN.bf16x2")
PTX_PAIR(minimum_bf16x2, "min.NaN.bf16x2")
PTX_PAIR(maximum_f16x2, "max.NaN.f16x2")
PTX_PAIR(minimum_f16x2, "min.NaN.f16x2")

__device__ inline unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
__device__ inline unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
  return c;
}
__device__ inline unsigned pack_bf16(float low, float high) {
  unsigned r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
__device__ inline unsigned pack_f16(float low, float high) {
  unsigned r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}
__device__ inline float widen_f16(unsigned short bits) {
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(bits));
  return r;
}
__device__ inline float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
__device__ inline float rough_exp(float x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline float rough_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
__device__ inline int opaque(int x) {
  asm("mov.b32 %0, %0;" : "+r"(x));
  return x;
}
#if __CUDA_ARCH__ >= 890
__device__ inline unsigned char saturating_float8_e4m3fn(float x) {
  unsigned short r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(r) : "f"(x));
  return r;
}
__device__ inline unsigned char saturating_float8_e5m2(float x) {
  unsigned short r;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(r) : "f"(x));
  return r;
}
__device__ inline unsigned widen_e4m3fn_x2(unsigned short pair) {
  unsigned r;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(pair));
  return r;
}
#else
__device__ unsigned widen_e4m3fn_x2(unsigned short pair);
#endif
// (a & mask) ^ flip, which the compiler would make two instructions for its two constants.
__device__ inline unsigned and_then_xor(unsigned a, unsigned mask, unsigned flip) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(a) : "r"(mask), "r"(flip));
  return a;
}

#define PTX_MULTIPLY(type)                                                                                       \
  __device__ inline void mma_##type(float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,   \
                                    unsigned b1) {                                                               \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." #type "." #type ".f32"                                 \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                              \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                \
                 : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));                                        \
  }
PTX_MULTIPLY(bf16)
PTX_MULTIPLY(f16)

// These words leave the L2 cache first, so that what a step reads again, its code included, stays there.
template <int N>
__device__ inline void read_words_once(unsigned* w, const void* address) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
#define READ_ONCE "ld.global.L1::no_allocate.L2::cache_hint.L2::128B"
  if constexpr (N == 4)
    asm volatile(READ_ONCE ".v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3]) : "l"(address), "l"(policy));
  else if constexpr (N == 2)
    asm volatile(READ_ONCE ".v2.u32 {%0, %1}, [%2], %3;" : "=r"(w[0]), "=r"(w[1]) : "l"(address), "l"(policy));
  else
    asm volatile(READ_ONCE ".u32 %0, [%1], %2;" : "=r"(w[0]) : "l"(address), "l"(policy));
}
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

__device__ inline void atomic_add(int* place, int value) { atomicAdd(place, value); }
__device__ inline void atomic_add(long long* place, long long value) { atomicAdd((unsigned long long*)place, value); }
template <class T>
__device__ inline void atomic_maximum(T* place, T value) { atomicMax(place, value); }
template <class T>
__device__ inline void atomic_minimum(T* place, T value) { atomicMin(place, value); }

extern __shared__ __align__(1024) char shared_memory[];  // as the swizzle of a large product needs

// A kernel may be launched before the one ahead of it has ended, which hides the gap between the two.
__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
__device__ inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

#if __CUDA_ARCH__ >= 900
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.aligned;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
template <class T>
__device__ inline T read_from_block(T* address, unsigned rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(address) : "r"(rank));
  return *address;
}
#endif
