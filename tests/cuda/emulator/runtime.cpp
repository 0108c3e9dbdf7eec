// The host side of CUDA, with the limits of the smallest card that Headway supports (sm_86).
#include <map>
#include <mutex>
#include <sstream>
#include <string>

#include "cuda_runtime.h"

namespace {

constexpr int kCards = 1;
constexpr size_t kPlainSharedBytes = 48 << 10, kMaxSharedBytes = 99 << 10;
constexpr size_t kMemoryBytes = size_t{8} << 30;

std::mutex device;  // Held by the host thread whose kernel is running.
std::map<void*, size_t> allowed_shared;
bool tracing = false;
std::ostringstream trace;

void note(const char* call, cudaStream_t stream) {
  const std::lock_guard lock(device);
  if (tracing) trace << call << " stream=" << uintptr_t(stream) << "\n";
}

}  // namespace

// For tests, through ctypes: the calls since the last such call, one a line, if it switched `on`.
extern "C" __attribute__((visibility("default"))) const char* take_trace(bool on) {
  static std::string taken;
  const std::lock_guard lock(device);
  taken = trace.str();
  trace.str("");
  tracing = on;
  return taken.c_str();
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid argument";
}

cudaError_t cudaSetDevice(int card) {
  return card >= 0 && card < kCards ? cudaSuccess : cudaErrorInvalidDevice;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int card) {
  *properties = {"emulator", 8, 6};
  return cudaSetDevice(card);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = kMemoryBytes;
  *free = kMemoryBytes / 2;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  note("fill", stream);
  std::memset(to, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  constexpr const char* kNames[] = {"upload", "download", "copy"};  // By kind.
  note(kNames[kind], stream);
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  note("wait", stream);
  return cudaSuccess;
}

namespace emulator {

cudaError_t allow_shared(void* kernel, int bytes) {
  if (size_t(bytes) > kMaxSharedBytes) return cudaErrorInvalidValue;
  const std::lock_guard lock(device);
  allowed_shared[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(void* kernel, const cudaLaunchConfig_t& config,
                   const std::function<void()>& thread) {
  const std::lock_guard lock(device);
  const dim3 grid = config.gridDim, block = config.blockDim;
  const size_t shared = config.dynamicSmemBytes;
  const auto within = [](unsigned n, unsigned most) { return n >= 1 && n <= most; };
  if (!within(grid.x, INT32_MAX) || !within(grid.y, 65535) || !within(grid.z, 65535) ||
      !within(block.x, kMaxThreads) || shared > max(kPlainSharedBytes, allowed_shared[kernel])) {
    return cudaErrorInvalidValue;
  }
  require(block.x % 32 == 0 && block.y * block.z == 1, "blocks must be one row of whole warps");
  if (tracing) {
    trace << "launch stream=" << uintptr_t(config.stream) << " kernel=" << kernel
          << " grid=" << grid.x << "," << grid.y << "," << grid.z << " threads=" << block.x
          << " shared=" << shared << "\n";
  }
  gridDim = grid;
  blockDim = block;
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block(shared, thread);
    }
  }
  return cudaSuccess;
}

}  // namespace emulator
