// ldmatrix and mma, by the formulas of the PTX manual for which lane holds which element.
#include "intrinsics.h"

namespace headway {
namespace {

struct Load {
  const uint16_t* row;
  uint16_t elements[4][2];
};

template <bool Transposed>
void run_load(void* const* lanes) {
  const auto of = [&](int lane) { return static_cast<Load*>(lanes[lane]); };
  for (int lane = 0; lane < 32; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      for (int i = 0; i < 2; ++i) {
        int row = lane / 4, column = lane % 4 * 2 + i;
        if (Transposed) std::swap(row, column);
        of(lane)->elements[matrix][i] = of(matrix * 8 + row)->row[column];
      }
    }
  }
}

template <bool Transposed>
uint4 load(const void* row) {
  emulator::require(emulator::is_shared(row, 16) && uintptr_t(row) % 16 == 0,
                    "ldmatrix takes aligned rows of shared memory");
  Load own{static_cast<const uint16_t*>(row), {}};
  emulator::meet_warp(&own, run_load<Transposed>);
  return __builtin_bit_cast(uint4, own.elements);
}

struct Mma {
  uint16_t a[8], b[4];
  float* c;
};

// "Matrix Fragments for mma.m16n8k16 with floating point type". The manual leaves open how the
// sums are ordered and rounded; here they go in order of k.
void run_mma(void* const* lanes) {
  float a[16][16], b[16][8], c[16][8];
  const auto widen = [](uint16_t bits) { return __uint_as_float(uint32_t(bits) << 16); };
  const auto c_of = [&](int lane, int i) -> float& {
    return c[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
  };
  for (int lane = 0; lane < 32; ++lane) {
    const Mma& own = *static_cast<Mma*>(lanes[lane]);
    const int group = lane >> 2, in_group = lane % 4;
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (i >= 4 && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = widen(own.a[i]);
    }
    for (int i = 0; i < 4; ++i)
      b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = widen(own.b[i]);
    for (int i = 0; i < 4; ++i) c_of(lane, i) = own.c[i];
  }
  for (int k = 0; k < 16; ++k) {
    for (int m = 0; m < 16; ++m) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) static_cast<Mma*>(lanes[lane])->c[i] = c_of(lane, i);
  }
}

}  // namespace

uint4 load_matrices(const void* row) { return load<false>(row); }
uint4 load_matrices_transposed(const void* row) { return load<true>(row); }

void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  Mma own{{}, {}, c};
  const uint32_t b[] = {b0, b1};
  std::memcpy(own.a, &a, sizeof own.a);
  std::memcpy(own.b, b, sizeof own.b);
  emulator::meet_warp(&own, run_mma);
}

}  // namespace headway
