// Stands in for hopper.cuh. What happens in the background on the GPU is in background.cpp.
struct TensorMap {
  const char* address;
  long long extents[3], strides[2], box_rows, unused[9];
};

extern "C" {
void shim_init_barrier(unsigned barrier, int arrivals);
void shim_arrive(unsigned barrier, int rank, int expected_bytes);
void shim_wait_for_phase(unsigned barrier, int parity);
void shim_copy_box(unsigned to, const TensorMap* map, unsigned barrier, int x, int y, int z, bool to_both);
void shim_copy_vector(unsigned to, const void* from, int bytes);
void shim_multiply(float* sums, unsigned long long left, unsigned long long right, int width, int form);
void shim_commit_multiplications();
void shim_wait_for_multiplications(int still_running);
}

inline unsigned shared_address(const void* pointer) { return (const char*)pointer - shared_memory; }
inline void init_barrier(unsigned barrier, int arrivals) { shim_init_barrier(barrier, arrivals); }
inline void publish_barriers() {}
inline void cluster_arrive_relaxed() {}
inline void wait_for_phase(unsigned barrier, int parity) { shim_wait_for_phase(barrier, parity); }
inline void arrive(unsigned barrier) { shim_arrive(barrier, -1, 0); }
inline void arrive_in_block(unsigned barrier, int rank) { shim_arrive(barrier, rank, 0); }
inline void arrive_expecting(unsigned barrier, int bytes) { shim_arrive(barrier, -1, bytes); }
template <bool ToBoth>
void copy_box(unsigned to, const TensorMap& map, unsigned barrier, int x, int y, int z) {
  shim_copy_box(to, &map, barrier, x, y, z, ToBoth);
}
inline void prefetch_map(const TensorMap&) {}
inline void copy_vector(unsigned to, const void* from, int bytes) { shim_copy_vector(to, from, bytes); }
inline void arrive_after_vectors(unsigned barrier) { arrive(barrier); }
inline void show_vectors_to_tensor_cores() {}
template <int N>
void lower_registers_to() {}
template <int N>
void raise_registers_to() {}
inline void pin(float&) {}
inline void pin(int&) {}
inline void begin_multiplications() { __syncwarp(); }
inline void commit_multiplications() { shim_commit_multiplications(); }
template <int StillRunning>
void wait_for_multiplications() {
  shim_wait_for_multiplications(StillRunning);
  __syncwarp();
}
template <bool IsBfloat16, int Width, bool LeftIsTransposed, bool RightIsTransposed>
void start_multiplication(float* sums, unsigned long long left, unsigned long long right) {
  shim_multiply(sums, left, right, Width, IsBfloat16 | LeftIsTransposed << 1 | RightIsTransposed << 2);
}
