// One step of a collective between GPUs. kernels.py defines the constants, and mirrors Step and Report.
//
// Ranks push: each writes its bytes into an inbox in every peer's window, and afterwards reads only its own window.
// Block k of a rank talks to block k of each peer and to nobody else. All state that changes is in device memory,
// so a CUDA graph can replay these kernels.

using u64 = unsigned long long;

struct Mail {
  u64 stage;  // 2n - 1 once the sender's block has begun step n, and 2n once it has written its bytes
  u64 code;
  u64 count;
  u64 padding;
};

struct Window {
  u64 is_broken;  // first, so that combine.cu can find it
  u64 has_quit[MOST_RANKS];
  u64 steps[BLOCKS];
  Mail mail[BLOCKS][MOST_RANKS];
};
static_assert(sizeof(Window) <= FIRST_INBOX, "the inboxes come after this");

enum Fate : u64 { ARRIVED, DISAGREED, LATE, QUIT, CANCELLED, STOPPED };

// In pinned host memory, where the host can look without waiting for the stream.
struct Report {
  u64 cancel;  // written by the host
  u64 is_filed;
  u64 code, count;
  u64 timeout_ns;
  u64 has_stopped[MOST_RANKS];  // written by the host, for a peer that it knows will not come
  u64 fates[MOST_RANKS];
  u64 codes[MOST_RANKS];
  u64 counts[MOST_RANKS];
};

struct Step {
  Window* windows[MOST_RANKS];
  char* addresses[MOST_RANKS];
  u64 lengths[MOST_RANKS];
  Report* report;
  u64 rank, size;
  u64 code, count;
  u64 timeout_ns;
};

inline void store_release(u64* address, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(address), "l"(value) : "memory");
}

inline u64 load_acquire(const u64* address) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

inline char* inbox(Window* window, u64 sender) {
  return reinterpret_cast<char*>(window) + FIRST_INBOX + sender * INBOX_BYTES;
}

template <class Word>
inline void copy_words(char* target, const char* source, u64 nbytes) {
  const u64 thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  const u64 words = nbytes / sizeof(Word);
  for (u64 i = thread; i < words; i += threads) {
    reinterpret_cast<Word*>(target)[i] = reinterpret_cast<const Word*>(source)[i];
  }
  for (u64 i = words * sizeof(Word) + thread; i < nbytes; i += threads) target[i] = source[i];
}

// By the whole grid.
inline void copy(char* target, const char* source, u64 nbytes) {
  const u64 low_bits = reinterpret_cast<u64>(target) | reinterpret_cast<u64>(source);
  if (low_bits % 16 == 0) {
    copy_words<uint4>(target, source, nbytes);
  } else if (low_bits % 4 == 0) {
    copy_words<unsigned>(target, source, nbytes);
  } else {
    copy_words<char>(target, source, nbytes);
  }
}

// Tells this block's twin on `peer` that it has reached `stage`, and waits to hear the same.
inline Fate meet(const Step& step, u64 peer, u64 stage) {
  Window* own = step.windows[step.rank];
  store_release(&step.windows[peer]->mail[blockIdx.x][step.rank].stage, stage);

  const u64* their_stage = &own->mail[blockIdx.x][peer].stage;
  const u64 deadline = nanoseconds() + step.timeout_ns;
  for (unsigned spins = 1; load_acquire(their_stage) < stage; ++spins) {
    if (spins % 1024 != 0) continue;
    Fate fate = ARRIVED;
    if (nanoseconds() > deadline) fate = LATE;
    if (load_acquire(&step.report->has_stopped[peer])) fate = STOPPED;
    if (load_acquire(&own->has_quit[peer])) fate = QUIT;
    if (load_acquire(&own->is_broken) || load_acquire(&step.report->cancel)) fate = CANCELLED;
    // Look once more: a peer may arrive and then quit, and that is no fault.
    if (fate != ARRIVED && load_acquire(their_stage) < stage) return fate;
  }
  return ARRIVED;
}

// By one thread of each block that found trouble. The first of them reports it.
inline void file_report(const Step& step, const Fate* fates) {
  Window* own = step.windows[step.rank];
  if (atomicExch(&own->is_broken, 1ull) != 0) return;

  bool all_arrived = true;
  for (u64 rank = 0; rank < step.size; ++rank) {
    const Mail& mail = own->mail[blockIdx.x][rank];
    step.report->fates[rank] = fates[rank];
    step.report->codes[rank] = load_acquire(&mail.code);
    step.report->counts[rank] = load_acquire(&mail.count);
    all_arrived &= fates[rank] == ARRIVED || fates[rank] == DISAGREED;
  }
  step.report->code = step.code;
  step.report->count = step.count;
  step.report->timeout_ns = step.timeout_ns;
  store_release(&step.report->is_filed, 1);

  // If all arrived then each sees the disagreement for itself, which says more than that we quit.
  if (all_arrived) return;
  for (u64 rank = 0; rank < step.size; ++rank) store_release(&step.windows[rank]->has_quit[step.rank], 1);
}

// Sends piece i to rank i, and ends when every rank's piece for this one is in its inbox.
extern "C" __global__ void __launch_bounds__(THREADS) deal(const __grid_constant__ Step step) {
  __shared__ Fate fates[MOST_RANKS];
  Window* own = step.windows[step.rank];
  const u64 peer = threadIdx.x;
  const bool is_envoy = peer < step.size;
  const u64 number = own->steps[blockIdx.x] + 1;
  if (__syncthreads_or(is_envoy && load_acquire(&own->is_broken))) return;

  // A peer that has begun this kernel has finished the ones before, so its inbox is free. Neither can it overwrite
  // its call while we read it, since it cannot pass the second meeting without us.
  if (is_envoy) {
    Mail& outgoing = step.windows[peer]->mail[blockIdx.x][step.rank];
    outgoing.code = step.code;
    outgoing.count = step.count;
    fates[peer] = meet(step, peer, 2 * number - 1);

    const Mail& incoming = own->mail[blockIdx.x][peer];
    const bool agrees = load_acquire(&incoming.code) == step.code && load_acquire(&incoming.count) == step.count;
    if (fates[peer] == ARRIVED && !agrees) fates[peer] = DISAGREED;
  }
  bool has_trouble = __syncthreads_or(is_envoy && fates[peer] != ARRIVED);

  if (!has_trouble) {
    for (u64 turn = 0; turn < step.size; ++turn) {
      const u64 receiver = (step.rank + turn) % step.size;  // so that the ranks do not all write to one GPU at once
      copy(inbox(step.windows[receiver], step.rank), step.addresses[receiver], step.lengths[receiver]);
    }
    __threadfence_system();
    __syncthreads();
    if (is_envoy) fates[peer] = meet(step, peer, 2 * number);
    has_trouble = __syncthreads_or(is_envoy && fates[peer] != ARRIVED);
  }

  if (threadIdx.x == 0) {
    own->steps[blockIdx.x] = number;
    if (has_trouble) file_report(step, fates);
  }
}

// Copies what rank i sent into piece i. After a fault it writes all ones, a NaN, so that stale data cannot pass.
extern "C" __global__ void __launch_bounds__(THREADS) collect(const __grid_constant__ Step step) {
  Window* own = step.windows[step.rank];
  for (u64 sender = 0; sender < step.size; ++sender) {
    if (!own->is_broken) {
      copy(step.addresses[sender], inbox(own, sender), step.lengths[sender]);
      continue;
    }
    for (u64 i = blockIdx.x * blockDim.x + threadIdx.x; i < step.lengths[sender]; i += gridDim.x * blockDim.x) {
      step.addresses[sender][i] = char(0xFF);
    }
  }
}
