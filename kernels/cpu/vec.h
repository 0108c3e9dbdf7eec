// Only this file, dots.h and matrix_tiles.h know an instruction set. Every other kernel is written
// once over `Vec`.
//
// The build turns off floating-point contraction, so the only fused operations are calls to
// `fma`, and every instruction set that has one gives the same bits. The portable build has none,
// and rounds twice. The reference build is the portable code with an `fma` that rounds either way:
// it is slow, serves nothing, and gives the bits that each of the others must give.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(HEADWAY_AVX512) || defined(HEADWAY_AVX2)
#include <immintrin.h>
#elif defined(HEADWAY_NEON)
#include <arm_neon.h>
#endif

#if defined(HEADWAY_REFERENCE) || defined(HEADWAY_NO_UNROLL)
#define UNROLL
#define UNROLL_4
#else
#define UNROLL _Pragma("GCC unroll 32")
#define UNROLL_4 _Pragma("GCC unroll 4")
#endif
#define NO_UNROLL _Pragma("GCC unroll 1")

namespace headway {

// kTileRows: the most rows in a register tile. kAccumulators: the registers that its sums may
// fill if it is wider than one panel or span, and so needs more for its operands.
#if defined(HEADWAY_AVX512)
constexpr int kLanes = 16, kTileRows = 12, kAccumulators = 24;
#elif defined(HEADWAY_AVX2)
constexpr int kLanes = 8, kTileRows = 6, kAccumulators = 10;
#elif defined(HEADWAY_NEON)
constexpr int kLanes = 4, kTileRows = 6, kAccumulators = 24;
#else
constexpr int kLanes = 4, kTileRows = 4, kAccumulators = 8;
#endif

// A span is 16 floats (one cache line) on every instruction set.
constexpr int kSpan = 16, kSpanVecs = kSpan / kLanes;

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23: adding it leaves an integer in the low bits.

struct Bf16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To>
inline To read_as(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// The compiler deletes a call to a function that only prefetches, unless it is inlined first.
__attribute__((always_inline)) inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<void*>(address), 0, 2);
}

// The compiler carries nothing that it has read from memory past this point in a register.
inline void keep_in_memory() { asm volatile("" ::: "memory"); }

inline Vec splat(float x) { return x - Vec{}; }
inline Vec load(const float* p) { return read_as<Vec>(p); }
inline void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

// Partial vectors, for the end of a row. Lanes from `n` up read as `fill` and are not written.
inline Vec load(const float* p, int64_t n, float fill = 0) {
  if (n >= kLanes) return load(p);
  Vec v = splat(fill);
  for (int i = 0; i < n; ++i) v[i] = p[i];
  return v;
}

inline void store(float* p, Vec v, int64_t n) {
  if (n >= kLanes) return store(p, v);
  for (int i = 0; i < n; ++i) p[i] = v[i];
}

#if defined(HEADWAY_AVX512)
constexpr bool kFused = true;
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load(const Bf16* p) {
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(0xffff, read_as<__m256i>(p))) << 16);
}
#elif defined(HEADWAY_AVX2)
constexpr bool kFused = true;
inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec load(const Bf16* p) {
  return Vec(Bits(_mm256_cvtepu16_epi32(read_as<__m128i>(p))) << 16);
}
#elif defined(HEADWAY_NEON)
constexpr bool kFused = true;
inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load(const Bf16* p) { return Vec(vshll_n_u16(read_as<uint16x4_t>(p), 16)); }
#else
#if defined(HEADWAY_REFERENCE)
inline bool reference_fuses = true;
inline Vec fma(Vec a, Vec b, Vec c) {
  if (!reference_fuses) return a * b + c;
  const auto lane = [&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); };
  return Vec{lane(0), lane(1), lane(2), lane(3)};
}
#else
constexpr bool kFused = false;
inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif
inline Vec load(const Bf16* p) {
  return Vec(Bits{p[0].bits, p[1].bits, p[2].bits, p[3].bits} << 16);
}
#endif

// sum_a += x * a and sum_b += x * b. AVX-512 could read x inside each multiply-add, and save the
// broadcast. On Ice Lake, doing that for half of a tile's rows makes it take a third longer.
inline void fma_pair(float x, Vec a, Vec b, Vec& sum_a, Vec& sum_b) {
  sum_a = fma(splat(x), a, sum_a);
  sum_b = fma(splat(x), b, sum_b);
}

// Integer products. A lane of `Pairs` holds two int16, and `add_products` adds both of a lane's
// products to its sum.
using Wholes = int32_t __attribute__((vector_size(kLanes * 4)));
using Pairs = int16_t __attribute__((vector_size(kLanes * 4)));
inline Bits splat_word(const void* p) { return read_as<uint32_t>(p) + Bits{}; }
inline Vec to_floats(Wholes sums) { return __builtin_convertvector(sums, Vec); }

// Signed bytes as int16. On x86, multiplying by 1 and 0 takes the place of two shifts.
inline Pairs odd_bytes(Bits bytes) { return Pairs(bytes) >> 8; }
inline Pairs even_bytes(Bits bytes) {
#if defined(HEADWAY_AVX512)
  return Pairs(_mm512_maddubs_epi16(_mm512_set1_epi16(1), __m512i(bytes)));
#elif defined(HEADWAY_AVX2)
  return Pairs(_mm256_maddubs_epi16(_mm256_set1_epi16(1), __m256i(bytes)));
#else
  return odd_bytes(bytes << 8);
#endif
}

#if defined(HEADWAY_NEON)
using PairSums = int32x4x2_t;  // A lane's two products stay apart until the end.
inline void add_products(PairSums& sums, Pairs a, Pairs b) {
  sums.val[0] = vmlal_s16(sums.val[0], vget_low_s16(a), vget_low_s16(b));
  sums.val[1] = vmlal_high_s16(sums.val[1], a, b);
}
inline Vec to_floats(PairSums sums) { return vcvtq_f32_s32(vpaddq_s32(sums.val[0], sums.val[1])); }
#else
using PairSums = Wholes;
inline void add_products(PairSums& sums, Pairs a, Pairs b) {
#if defined(HEADWAY_AVX512)
  sums += Wholes(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(HEADWAY_AVX2)
  sums += Wholes(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#else
  const auto first = [](Pairs v) { return Wholes(Bits(v) << 16) >> 16; };
  sums += first(a) * first(b) + (Wholes(a) >> 16) * (Wholes(b) >> 16);
#endif
}
#endif

// Two sums that share a factor. AVX2 has just enough registers for a tile of these, and compilers
// spill some sums unless they are told the order.
inline void add_products(PairSums& sum_a, PairSums& sum_b, Pairs x, Pairs a, Pairs b) {
#if defined(HEADWAY_AVX2)
  Pairs product;
  asm("vpmaddwd %4, %2, %3\n\tvpmaddwd %5, %2, %2\n\tvpaddd %3, %0, %0\n\tvpaddd %2, %1, %1"
      : "+x"(sum_a), "+x"(sum_b), "+&x"(x), "=&x"(product)
      : "x"(a), "x"(b));
#else
  add_products(sum_a, x, a);
  add_products(sum_b, x, b);
#endif
}

// Lane i of the result is lane i ^ Distance of `v`.
template <int Distance, class V, int... Lane>
inline V swap_lanes(V v, std::integer_sequence<int, Lane...>) {
  return V{v[Lane ^ Distance]...};
}

// Combines all lanes, for an operation whose order does not matter.
template <int Distance = kLanes / 2, class Operation>
inline int32_t fold(Wholes v, Operation operation) {
  v = operation(v, swap_lanes<Distance>(v, std::make_integer_sequence<int, kLanes>{}));
  if constexpr (Distance > 1) return fold<Distance / 2>(v, operation);
  return v[0];
}

// Sixteen bytes, repeated to fill a vector.
inline Bits byte_table(const int8_t* bytes) {
  Bits table{};
  UNROLL for (int i = 0; i < kLanes; ++i) table[i] = read_as<uint32_t>(bytes + i % 4 * 4);
  return table;
}

// Byte i of the result is byte indices[i] of its 16 in `table`, or 0 if that index is 0x80.
inline Bits look_up(Bits table, Bits indices) {
#if defined(HEADWAY_AVX512)
  return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
#elif defined(HEADWAY_AVX2)
  return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
#elif defined(HEADWAY_NEON)
  return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
#else
  uint8_t entries[16], bytes[16];
  std::memcpy(entries, &table, 16);
  std::memcpy(bytes, &indices, 16);
  for (uint8_t& byte : bytes) byte = byte < 16 ? entries[byte] : 0;
  return read_as<Bits>(bytes);
#endif
}

// Four-bit floats. A lane of `codes` holds eight, and `fp4_at` gives number k of each lane, times
// kFp4Gain. That is what an integer conversion makes of twice the value in a lane's top byte.
constexpr float kFp4Gain = 0x1p25f;
constexpr int8_t kFp4Doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

#if defined(HEADWAY_AVX512)
inline Vec fp4_at(Bits codes, int k) {
  Vec table{};
  UNROLL for (int i = 0; i < kLanes; ++i) table[i] = kFp4Doubled[i] * (kFp4Gain / 2);
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(codes >> 4 * k), table);
}
#elif defined(HEADWAY_AVX2) || defined(HEADWAY_NEON)
inline Vec fp4_at(Bits codes, int k) {
  const Bits table = byte_table(kFp4Doubled);
  Bits to_top{};
  UNROLL for (int i = 0; i < kLanes; ++i) to_top[i] = (i % 4 * 4 + k / 2) << 24 | 0x808080;
  const Bits doubled = look_up(table, codes >> k % 2 * 4 & 0x0f0f0f0fu);  // Four values of k share it.
  return __builtin_convertvector(Wholes(look_up(doubled, to_top)), Vec);
}
#else
inline Vec fp4_at(Bits codes, int k) {
  const auto lane = [&](int i) { return kFp4Doubled[codes[i] >> 4 * k & 15]; };
  return __builtin_convertvector(Wholes{lane(0), lane(1), lane(2), lane(3)}, Vec) * (kFp4Gain / 2);
}
#endif

using Halves = int16_t __attribute__((vector_size(kLanes * 2)));
using HalfBits = uint16_t __attribute__((vector_size(kLanes * 2)));

#if defined(HEADWAY_AVX512)
inline Vec from_halves(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, __m256i(h)); }
#elif defined(HEADWAY_AVX2)
inline Vec from_halves(Halves h) { return _mm256_cvtph_ps(__m128i(h)); }
#elif defined(HEADWAY_NEON)
inline Vec from_halves(Halves h) { return vcvt_f32_f16(vreinterpret_f16_s16(h)); }
#else
inline Vec from_halves(Halves h) {  // Finite ones only.
  return Vec(Bits(__builtin_convertvector(h, Wholes)) << 13 & 0x8fffe000u) * 0x1p112f;
}
#endif

inline Vec load(const F16* p) {
  const Halves h = read_as<Halves>(p);
#if defined(HEADWAY_AVX512) || defined(HEADWAY_AVX2) || defined(HEADWAY_NEON)
  return from_halves(h);
#else
  const Wholes not_finite = (__builtin_convertvector(h, Wholes) & 0x7c00) == 0x7c00;
  return Vec(Wholes(from_halves(h)) | (not_finite & 0x7f800000));
#endif
}

// A lane of `codes` holds two E4M3 floats. This is number k of each lane, times kFp8Gain. They go
// through float16, whose conversion takes subnormal numbers at full speed.
constexpr float kFp8Gain = 0x1p-8f;
inline Vec fp8_at(HalfBits codes, int k) {
  const Halves on_top = Halves(k == 0 ? codes << 8 : codes);
  return from_halves(Halves(HalfBits(on_top >> 1) & 0xbf80));
}

// Both 16-bit types round to nearest, ties to even.
inline Vec round_to_bfloat16(Vec x) {
  const Bits rounded = (Bits(x) + 0x7fffu + (Bits(x) >> 16 & 1u)) & 0xffff0000u;
  return Vec(x != x ? Bits{} + 0x7fc00000u : rounded);
}

inline void store_low_halves(void* p, Bits words) {
  const HalfBits halves = __builtin_convertvector(words, HalfBits);
  std::memcpy(p, &halves, sizeof halves);
}

inline void store(Bf16* p, Vec x) { store_low_halves(p, Bits(round_to_bfloat16(x)) >> 16); }

// A finite number stays finite: beyond the type's range, it becomes the largest.
inline void store(F16* p, Vec x) {
  constexpr float kLargest = 65504, kLeastNormal = 0x1p-14f;
  const Vec size = Vec(Bits(x) & 0x7fffffffu), within = size < kLargest ? size : splat(kLargest);
  const Bits rebiased = Bits(within) - ((127u - 15u) << 23);
  const Bits normal = (rebiased + 0xfffu + (rebiased >> 13 & 1u)) >> 13;
  const Bits subnormal = Bits(within + 0.5f) - Bits(splat(0.5f));  // The sum has steps of 2^-24.
  const Bits finite = within < kLeastNormal ? subnormal : normal;
  const Bits halves = (size == __builtin_inff() ? Bits{} + 0x7c00u : finite) | (Bits(x) >> 16 & 0x8000u);
  store_low_halves(p, x != x ? Bits{} + 0x7e00u : halves);
}

// Partial vectors of either.
template <class T>
inline Vec load(const T* p, int64_t n) {
  if (n >= kLanes) return load(p);
  T lanes[kLanes] = {};
  std::copy_n(p, n, lanes);
  return load(lanes);
}

template <class T>
inline void store(T* p, Vec v, int64_t n) {
  if (n >= kLanes) return store(p, v);
  T lanes[kLanes];
  store(lanes, v);
  std::copy_n(lanes, n, p);
}

inline float widen(Bf16 x) {
  const uint32_t bits = uint32_t{x.bits} << 16;
  return read_as<float>(&bits);
}

// e^x to about one part in 10^7. Below e^-64 it gives 0, which keeps slow denormals away.
inline Vec exp(Vec x) {
  const Vec clamped = x > 88.0f ? splat(88.0f) : x;
  const Vec magic = splat(kRounder);
  const Vec shifted = fma(clamped, splat(1.44269504f), magic);
  const Vec n = shifted - magic;
  const Vec r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), clamped));  // x - n ln 2
  Vec series = splat(1.0f / 5040);
  UNROLL for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, r, splat(c));
  }
  const Vec result = series * Vec((Bits(shifted) + 127) << 23);
  return x < -64.0f ? Vec{} : result;
}

inline Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

// Term i always lands in partial sum i % 16, so the order depends on nothing but positions.
class OrderedSum {
 public:
  // Adds `term(i)`, the vector of terms i, i + 1, ..., over [0, n). Terms from n up must be zero,
  // and only the last call's n may end within a span.
  template <class Term>
  void add(int64_t n, Term term) {
    OrderedSum own = *this;  // It stays in registers, whatever `term` stores.
    for (int64_t i = 0; i < n; i += kSpan) {
      UNROLL for (int v = 0; v < kSpanVecs; ++v) own.partial_[v] += term(i + v * kLanes);
    }
    *this = own;
  }

  float total() const {
    float total = 0;
    UNROLL for (int i = 0; i < kSpan; ++i) total += partial_[i / kLanes][i % kLanes];
    return total;
  }

 private:
  Vec partial_[kSpanVecs] = {};
};

template <class Term>
inline float sum_in_order(int64_t n, Term term) {
  OrderedSum sum;
  sum.add(n, term);
  return sum.total();
}

inline float sum_of_squares(const float* x, int64_t size) {
  return sum_in_order(size, [&](int64_t i) {
    const Vec v = load(x + i, size - i);
    return v * v;
  });
}

inline float largest_lane(Vec v) {
  float largest = v[0];
  UNROLL for (int i = 1; i < kLanes; ++i) largest = std::max(largest, v[i]);
  return largest;
}

// The largest of n > 0 values. NaNs after the first value are passed over.
inline float max_of(const float* x, int64_t n) {
  constexpr int kChains = 4;
  const auto larger = [](Vec v, Vec best) { return v > best ? v : best; };
  Vec chains[kChains], best = splat(x[0]);
  UNROLL for (int c = 0; c < kChains; ++c) chains[c] = best;
  int64_t i = 0;
  for (; i + kChains * kLanes <= n; i += kChains * kLanes) {
    UNROLL for (int c = 0; c < kChains; ++c) chains[c] = larger(load(x + i + c * kLanes), chains[c]);
  }
  UNROLL for (int c = 0; c < kChains; ++c) best = larger(chains[c], best);
  for (; i < n; i += kLanes) best = larger(load(x + i, n - i, x[0]), best);
  return largest_lane(best);
}

// The indices of the k <= n largest values, largest first, ties to the lower index. They are valid
// and distinct even among NaNs.
inline void top_indices(const float* x, int64_t n, int64_t k, int32_t* top) {
  for (int64_t i = 0; k > 0 && i < n; ++i) {
    int64_t at = std::min(i, k);
    for (; at > 0 && x[i] > x[top[at - 1]]; --at) {
      if (at < k) top[at] = top[at - 1];
    }
    if (at < k) top[at] = i;
  }
}

// Calls f(std::integral_constant<int, n>) for 1 <= n <= Most: a run-time size picks a tile shape.
template <int Most, class F>
inline void with_constant(int n, F f) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, f);
  }
  f(std::integral_constant<int, Most>{});
}

}  // namespace headway
