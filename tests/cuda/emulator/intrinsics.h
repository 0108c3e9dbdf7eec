// Stands in for kernels/cuda/intrinsics.h, which says what each function does.
#pragma once

#include "cuda_runtime.h"

#define UNROLL

namespace headway {

template <class T>
T* shared_memory() {
  return static_cast<T*>(emulator::shared_memory());
}

inline uint32_t narrow_pair(float first, float second) {
  const auto narrow = [](float value) -> uint32_t {
    const uint32_t bits = __float_as_uint(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(first) | narrow(second) << 16;
}

// Inline, so that the sanitizer sees the read.
inline void copy_async(void* to, const void* from, bool wanted = true) {
  emulator::require(emulator::is_shared(to, 16) && (uintptr_t(to) | uintptr_t(from)) % 16 == 0,
                    "cp.async takes 16 aligned bytes to shared memory");
  const uint4 bytes = wanted ? *static_cast<const uint4*>(from) : uint4{};
  emulator::start_copy(to, &bytes);
}

using emulator::commit_copies;

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

uint4 load_matrices(const void* row);
uint4 load_matrices_transposed(const void* row);
void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1);

}  // namespace headway
