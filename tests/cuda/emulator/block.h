// Runs the threads of one block, in turns that are as unkind as CUDA allows.
#pragma once

#include <cstddef>
#include <functional>

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

#pragma GCC visibility push(hidden)

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kMaxThreads = 1024;

// Ends the process, as a sanitizer does: an exception cannot leave a fiber.
void require(bool holds, const char* rule);

void run_block(size_t shared_bytes, const std::function<void()>& thread);

void* shared_memory();
bool is_shared(const void* pointer, size_t bytes);

void meet_block();

// An instruction of the whole warp. Once all lanes have come, it runs once on their operands.
using Instruction = void (*)(void* const* lanes);
void meet_warp(void* operands, Instruction instruction);

// Asynchronous copies of 16 bytes. One lands only when it is waited for, and until then its
// target holds NaNs.
void start_copy(void* to, const void* bytes);
void commit_copies();
void wait_copies(size_t pending);

}  // namespace emulator

#pragma GCC visibility pop
