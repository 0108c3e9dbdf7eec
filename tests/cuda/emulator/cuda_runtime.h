// As much of CUDA as the kernels use, on the CPU. Device memory is host memory, and a launch has
// run by the time it returns.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#include "block.h"

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define CUDART_VERSION 0

struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

using std::max;
using std::min;

// C libraries differ in the last bit of this one, and tests/numerics has recorded bits.
#define log1pf(x) float(std::log1p(double(x)))
inline float __fdividef(float a, float b) { return a / b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline void __syncthreads() { emulator::meet_block(); }

// Threads take turns, and never in the middle of this.
template <class T>
T atomicAdd(T* to, T value) {
  return (*to += value) - value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  struct Operands {
    T given, taken;
    int distance;
  } own{value, value, distance};
  emulator::require(mask == 0xffffffffu, "only whole warps can shuffle here");
  emulator::meet_warp(&own, [](void* const* lanes) {
    const auto of = [&](int lane) { return static_cast<Operands*>(lanes[lane]); };
    for (int lane = 0; lane < 32; ++lane) of(lane)->taken = of(lane ^ of(lane)->distance)->given;
  });
  return own.taken;
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue, cudaErrorInvalidDevice };
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = struct Stream*;
#define cudaStreamPerThread (reinterpret_cast<cudaStream_t>(2))

struct cudaDeviceProp {
  char name[256];
  int major, minor;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device);
cudaError_t cudaMemGetInfo(size_t* free, size_t* total);
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);

namespace emulator {
cudaError_t allow_shared(void* kernel, int bytes);
cudaError_t launch(void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& thread);
}  // namespace emulator

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<void*>(kernel), bytes);
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  return emulator::launch(reinterpret_cast<void*>(kernel), *config, [&] { kernel(arguments...); });
}
