// What products and attention need beside the prelude: tiles that a warp multiplies, and weights as words.
__device__ inline bool any_in_warp(bool condition) { return __any_sync(0xffffffffu, condition); }
__device__ inline u32 join_halves(u16 low, u16 high) { return low | u32(high) << 16; }

using Sums = Vec<float, 4>;
__device__ inline Sums multiply_bf16(Sums sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  mma_bf16(sums.lane, a0, a1, a2, a3, b0, b1);
  return sums;
}
__device__ inline Sums multiply_f16(Sums sums, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  mma_f16(sums.lane, a0, a1, a2, a3, b0, b1);
  return sums;
}

// Tensor cores would round float32, so the same tiles are multiplied column by column, through shuffles.
template <int Columns, int Rows>
__device__ inline Sums multiply_f32(Sums sums, Sums top, Sums bottom, Sums right) {
  const int quarter = threadIdx.x % 4;
  _Pragma("unroll") for (int column = 0; column < Columns; ++column) {
    Sums theirs;
    LANES(4) theirs.set(l, __shfl_sync(0xffffffffu, right[l], column * 4 + quarter));
    _Pragma("unroll") for (int half = 0; half < Rows; ++half) {
      float sum = 0;
      LANES(4) sum = fmaf((half ? bottom : top)[l], theirs[l], sum);
      sum += shuffle_xor(sum, 1);
      sum += shuffle_xor(sum, 2);
      if (quarter == column / 2) sums.lane[half * 2 + column % 2] += sum;
    }
  }
  return sums;
}

template <int N>
__device__ inline Vec<u32, N> read_once(const void* address) {
  Vec<u32, N> words;
  read_words_once<N>(words.lane, address);
  return words;
}

// A vector of one word is a plain u32.
template <int N>
struct WordsOf { using Type = Vec<u32, N>; };
template <>
struct WordsOf<1> { using Type = u32; };
template <class Words>
__device__ inline auto as_words(Words words) { return bit_cast<Vec<u32, sizeof(Words) / 4>>(words); }

// Each of N elements in the low bits of a word of its own. The bits above it are any.
template <int Bytes, int N, class Words>
__device__ inline Vec<u32, N> elements_of(Words words) {
  Vec<u32, N> elements;
  LANES(N) elements.set(l, as_words(words)[l * Bytes / 4] >> (l * Bytes % 4 * 8));
  return elements;
}

// Two of N elements to a word, each from its byte `First` on.
template <int Bytes, int First, int N, class Words>
__device__ inline auto pairs_of(Words words) {
  Vec<u32, N / 2> pairs;
  LANES(N / 2) {
    const int low = 2 * l * Bytes + First, high = low + Bytes;
    const int selector = (low % 4) * 0x11 + 0x10 + (4 + high % 4) * 0x1100 + (high % 4 < 3) * 0x1000;
    pairs.set(l, __byte_perm(as_words(words)[low / 4], as_words(words)[high / 4], selector));
  }
  return bit_cast<typename WordsOf<N / 2>::Type>(pairs);
}

template <u32 Mask, u32 Flip, class Words>
__device__ inline Words masked(Words words) {
  auto each = as_words(words);
  LANES(sizeof(Words) / 4) each.set(l, and_then_xor(each[l], Mask, Flip));
  return bit_cast<Words>(each);
}

// Every 8-bit float is a float16.
template <int N, class Words>
__device__ inline Halves<N> widen_float8_e4m3fn(Words words) {
  Halves<N> halves;
  LANES(N / 2) halves.pair[l] = widen_e4m3fn_x2(as_words(words)[l / 2] >> (l % 2 * 16));
  return halves;
}
template <int N, class Words>
__device__ inline Halves<N> widen_float8_e5m2(Words words) {
  Halves<N> halves;
  LANES(N / 2) halves.pair[l] = __byte_perm(as_words(words)[l / 2], 0, l % 2 ? 0x3424 : 0x1404);
  return halves;
}
