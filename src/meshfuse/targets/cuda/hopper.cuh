// The inline PTX of large products, which only sm_90a has. Shared memory is named by 32-bit addresses.
struct __align__(64) TensorMap { unsigned long long opaque[16]; };

__device__ inline unsigned shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// A barrier in shared memory ends a phase when all have arrived, and all the bytes that it expects are there.
__device__ inline void init_barrier(unsigned barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
__device__ inline void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
// It does not wait for this thread's stores.
__device__ inline void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
__device__ inline void wait_for_phase(unsigned barrier, int parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               ::"r"(barrier), "r"(parity) : "memory");
}
__device__ inline void arrive(unsigned barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
__device__ inline void arrive_in_block(unsigned barrier, int rank) {
  asm volatile("{.reg .u32 a; mapa.shared::cluster.u32 a, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [a];}"
               ::"r"(barrier), "r"(rank) : "memory");
}
__device__ inline void arrive_expecting(unsigned barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// TMA copies one box of a tensor, with zeros past its edges, to this block or to both blocks of a cluster.
template <bool ToBoth>
__device__ inline void copy_box(unsigned to, const TensorMap& map, unsigned barrier, int x, int y, int z) {
#define COPY_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
  if constexpr (ToBoth)
    asm volatile(COPY_BOX ".multicast::cluster [%0], [%1, {%3, %4, %5}], [%2], %6;"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"((unsigned short)3) : "memory");
  else
    asm volatile(COPY_BOX " [%0], [%1, {%3, %4, %5}], [%2];"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}
__device__ inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Copies 16 bytes, of which all but the first `bytes` are zeros.
__device__ inline void copy_vector(unsigned to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}
__device__ inline void arrive_after_vectors(unsigned barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
__device__ inline void show_vectors_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int N>
__device__ inline void lower_registers_to() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N>
__device__ inline void raise_registers_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

// The compiler may move nothing that is computed from these across this point.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void pin(int& number) { asm volatile("" : "+r"(number)); }

__device__ inline void begin_multiplications() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_multiplications() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int StillRunning>
__device__ inline void wait_for_multiplications() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(StillRunning) : "memory");
}

#define TEN(tens) ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9"
#define UP_TO_29 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TEN(1) TEN(2)
#define UP_TO_59 UP_TO_29 TEN(3) TEN(4) TEN(5)
#define UP_TO_89 UP_TO_59 TEN(6) TEN(7) TEN(8)
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_32(at) SUMS_16(at), SUMS_16(at + 16)
#define WGMMA_OF(type, width, registers, descriptors, transposes, ...)                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32." type "." type " {" registers "}, " \
               descriptors ", 1, 1, 1, " transposes ";"                                               \
               : __VA_ARGS__                                                                          \
               : "l"(left), "l"(right), "n"(int(LeftIsTransposed)), "n"(int(RightIsTransposed)))
#define WGMMA(width, ...)                                                           \
  if constexpr (Width == width && IsBfloat16) WGMMA_OF("bf16", width, __VA_ARGS__); \
  if constexpr (Width == width && !IsBfloat16) WGMMA_OF("f16", width, __VA_ARGS__);

// Four warps start sums += left @ right, of 64 x 16 by 16 x Width. Each has 16 rows of the sums, laid out as mma.sync's.
template <bool IsBfloat16, int Width, bool LeftIsTransposed, bool RightIsTransposed>
__device__ inline void start_multiplication(float* sums, unsigned long long left, unsigned long long right) {
  WGMMA(64, UP_TO_29 ",%30,%31", "%32, %33", "%34, %35", SUMS_32(0))
  WGMMA(128, UP_TO_59 ",%60,%61,%62,%63", "%64, %65", "%66, %67", SUMS_32(0), SUMS_32(32))
  WGMMA(192, UP_TO_89 ",%90,%91,%92,%93,%94,%95", "%96, %97", "%98, %99", SUMS_32(0), SUMS_32(32), SUMS_32(64))
  WGMMA(256, UP_TO_89 TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127", "%128, %129", "%130, %131",
        SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96))
}
