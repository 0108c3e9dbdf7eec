// Takes the place of the compiler's header where AVX-512 cannot run, since QEMU has none.
#pragma once

#if defined(__x86_64__)
#include_next <immintrin.h>
#endif

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// SIMDe 0.7 gives this alias the wrong parameters.
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// And it lacks this one.
#ifndef _mm512_maskz_cvtepu16_epi32
inline simde__m512i widen_unsigned(simde__m256i x) {
  const simde__m256i low = simde_mm256_cvtepu16_epi32(simde_mm256_castsi256_si128(x));
  const simde__m256i high = simde_mm256_cvtepu16_epi32(simde_mm256_extracti128_si256(x, 1));
  return simde_mm512_inserti64x4(simde_mm512_castsi256_si512(low), high, 1);
}
#define _mm512_maskz_cvtepu16_epi32(mask, x) simde_mm512_maskz_mov_epi32(mask, widen_unsigned(x))
#endif

// And this one.
#ifndef _mm512_maskz_cvtph_ps
inline simde__m512 widen_halves(simde__m256i x) {
  const simde__m512i bits = _mm512_maskz_cvtepu16_epi32(0xffff, x);
  const auto part = [&](int mask, int shift) {
    return simde_mm512_slli_epi32(simde_mm512_and_si512(bits, simde_mm512_set1_epi32(mask)), shift);
  };
  const simde__m512i moved = simde_mm512_or_si512(part(0x8000, 16), part(0x7fff, 13));
  const simde__m512i scaled = simde_mm512_castps_si512(
      simde_mm512_mul_ps(simde_mm512_castsi512_ps(moved), simde_mm512_set1_ps(0x1p112f)));
  const auto not_finite =
      simde_mm512_cmpeq_epi32_mask(part(0x7c00, 0), simde_mm512_set1_epi32(0x7c00));
  const simde__m512i exponent =
      simde_mm512_maskz_mov_epi32(not_finite, simde_mm512_set1_epi32(0x7f800000));
  return simde_mm512_castsi512_ps(simde_mm512_or_si512(scaled, exponent));
}
#define _mm512_maskz_cvtph_ps(mask, x) simde_mm512_maskz_mov_ps(mask, widen_halves(x))
#endif
