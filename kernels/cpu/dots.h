// Dot-product instructions, which only some processors of an instruction set have.
//
// They are written as assembly, so that the compiler uses them nowhere else, and a product picks
// its tiles when it runs. Other tiles give the same bits without them. The reference build has
// plain versions.
#pragma once

#include "vec.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(HEADWAY_NEON) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace headway {

struct Dots {
  bool integer = false;  // Of int8, and on x86 of int16 too.
  bool bfloat16 = false;
  bool matrix = false;  // Arm's, of int8.
};

#if defined(HEADWAY_AVX512) || defined(HEADWAY_REFERENCE)
constexpr Dots kBuiltDots{true, true};
#elif defined(HEADWAY_AVX2)
constexpr Dots kBuiltDots{true, false};
#elif defined(HEADWAY_NEON)
constexpr Dots kBuiltDots{true, false, true};
#else
constexpr Dots kBuiltDots{};
#endif

// Those of this build that the processor says it has.
inline Dots offered_dots() {
#if defined(HEADWAY_REFERENCE)
  return kBuiltDots;
#elif defined(__x86_64__) && (defined(HEADWAY_AVX512) || defined(HEADWAY_AVX2))
  unsigned last_subleaf = 0, features = 0, more = 0, unused;
  __get_cpuid_count(7, 0, &last_subleaf, &unused, &features, &unused);
  if (last_subleaf >= 1) __get_cpuid_count(7, 1, &more, &unused, &unused, &unused);
  const bool avx512_vnni = features >> 11 & 1, avx_vnni = more >> 4 & 1,
             avx512_bf16 = more >> 5 & 1;
  return kLanes == 16 ? Dots{avx512_vnni, avx512_bf16} : Dots{avx_vnni, false};
#elif defined(HEADWAY_NEON) && defined(__linux__)
  const bool asimddp = getauxval(AT_HWCAP) >> 20 & 1, i8mm = getauxval(AT_HWCAP2) >> 13 & 1;
  return {asimddp, false, asimddp && i8mm};
#else
  return {};
#endif
}

// dot_pairs:    as add_products.
// dot_quads:    sums += the four products of a lane's bytes. The inputs are signed. So are the
//               weights, unless kQuadOffset has been added to them.
// dot_bfloat16: sums += the product of a lane's high halves, and then that of its low ones. Each
//               is a fused multiply-add. No operand or sum may be subnormal.
#if defined(HEADWAY_AVX512) || defined(HEADWAY_AVX2)
constexpr bool kDotsPairs = true;
constexpr int kQuadOffset = 128;
#else
constexpr bool kDotsPairs = false;
constexpr int kQuadOffset = 0;
#endif

inline void plain_dot_bfloat16(Vec& sums, Bits inputs, Bits weights) {
  sums = fma(Vec(inputs & 0xffff0000u), Vec(weights & 0xffff0000u), sums);
  sums = fma(Vec(inputs << 16), Vec(weights << 16), sums);
}

#if defined(HEADWAY_AVX512)
inline void dot_pairs(PairSums& sums, Pairs inputs, Pairs weights) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
}
inline void dot_quads(Wholes& sums, Bits inputs, Bits weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
}
inline void dot_bfloat16(Vec& sums, Bits inputs, Bits weights) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
}
#elif defined(HEADWAY_AVX2)
inline void dot_pairs(PairSums& sums, Pairs inputs, Pairs weights) {
  asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
}
inline void dot_quads(Wholes& sums, Bits inputs, Bits weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
}
#elif defined(HEADWAY_NEON)
inline void dot_quads(Wholes& sums, Bits inputs, Bits weights) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(weights), "w"(inputs));
}
// Each operand has two runs of eight bytes. Sum 2 * i + j gains run i of the inputs times run j
// of the weights.
inline void dot_matrices(Wholes& sums, Bits inputs, Bits weights) {
  asm(".arch armv8.2-a+dotprod+i8mm\n\tsmmla %0.4s, %1.16b, %2.16b"
      : "+w"(sums)
      : "w"(inputs), "w"(weights));
}
#else
inline void dot_quads(Wholes& sums, Bits inputs, Bits weights) {
  for (int shift = 0; shift < 32; shift += 8) {
    sums += (Wholes(inputs << shift) >> 24) * (Wholes(weights << shift) >> 24);
  }
}
inline void dot_bfloat16(Vec& sums, Bits inputs, Bits weights) {
  plain_dot_bfloat16(sums, inputs, weights);
}
#endif

// For the builds that lack them, whose tiles are then never made.
void dot_pairs(PairSums& sums, Pairs inputs, Pairs weights);
void dot_bfloat16(Vec& sums, Bits inputs, Bits weights);

// Ranks with one fingerprint must give the same bits. So a processor whose instruction rounds in
// another way than the one above counts as lacking it.
#if defined(HEADWAY_AVX512)
[[gnu::noinline]] inline bool bfloat16_dot_rounds_as_described() {
  Bits random{}, differences{};
  for (int lane = 0; lane < kLanes; ++lane) random[lane] = lane;
  const auto numbers = [&] {  // Each half has one of 8 exponents.
    random = random * 1664525u + 1013904223u;
    return ((random ^ random >> 16) & 0x83ff83ffu) | 0x3c003c00u;
  };
  Vec found{}, expected{};
  for (int term = 0; term < 64; ++term) {
    const Bits inputs = numbers(), weights = numbers();
    dot_bfloat16(found, inputs, weights);
    plain_dot_bfloat16(expected, inputs, weights);
    differences |= Bits(found) ^ Bits(expected);
  }
  return !fold(Wholes(differences), [](Wholes a, Wholes b) { return a | b; });
}
#else
inline bool bfloat16_dot_rounds_as_described() { return true; }
#endif

inline Dots find_dots() {
  const Dots offered = offered_dots();
  return {offered.integer, offered.bfloat16 && bfloat16_dot_rounds_as_described(), offered.matrix};
}

// Those in use. Tests turn them off, to run the tiles of other processors.
inline Dots dots = find_dots();

}  // namespace headway
