// A warp runs alone all the way to the next barrier, and the order of warps and lanes reverses
// from block to block. So a missing barrier gives a wrong result here, and not just sometimes.
#include "block.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fiber.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarp = 32;

enum class State { kReady, kAtInstruction, kAtBarrier, kDone };

struct Copy {
  void* to;
  size_t set;
  char bytes[16];
};

struct Thread {
  Fiber fiber;
  State state;
  Instruction instruction;
  void* operands;
  std::vector<Copy> copies;
  size_t committed;  // How many sets of copies.
};

Thread threads[kMaxThreads];
const std::function<void()>* body;
char* shared;
size_t shared_size;
bool reversed = false;

Thread& current() { return threads[threadIdx.x]; }

void stop_at(State state) {
  current().state = state;
  current().fiber.yield();
}

void thread_main() {
  for (;;) {
    (*body)();
    require(current().copies.empty(), "a thread ended with copies in flight");
    stop_at(State::kDone);
  }
}

unsigned in_turn(unsigned i, unsigned count) { return reversed ? count - 1 - i : i; }

// Until every lane is done or at a barrier.
void run_warp(unsigned first) {
  Thread* lanes = threads + first;
  for (;;) {
    unsigned waiting = 0;
    for (unsigned i = 0; i < kWarp; ++i) {
      threadIdx.x = first + in_turn(i, kWarp);
      if (current().state == State::kReady) current().fiber.resume(thread_main);
      waiting += current().state == State::kAtInstruction;
    }
    if (waiting == 0) return;
    void* operands[kWarp];
    for (unsigned lane = 0; lane < kWarp; ++lane) {
      require(waiting == kWarp && lanes[lane].instruction == lanes[0].instruction,
              "a warp diverged at an instruction that needs all its lanes");
      operands[lane] = lanes[lane].operands;
      lanes[lane].state = State::kReady;
    }
    lanes[0].instruction(operands);
  }
}

}  // namespace

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "emulator: %s (block %u, %u, %u; thread %u)\n", rule, blockIdx.x, blockIdx.y,
               blockIdx.z, threadIdx.x);
  std::abort();
}

void run_block(size_t shared_bytes, const std::function<void()>& thread) {
  const unsigned count = blockDim.x, warps = count / kWarp;
  body = &thread;
  reversed = !reversed;
  shared_size = shared_bytes;
  shared = static_cast<char*>(std::malloc(shared_bytes));  // Of the exact size, for the sanitizer.
  std::memset(shared, 0xff, shared_bytes);                 // NaNs.
  for (unsigned done = 0; done < count;) {
    for (unsigned i = 0; i < count; ++i) threads[i].state = State::kReady;
    for (unsigned i = 0; i < warps; ++i) run_warp(in_turn(i, warps) * kWarp);
    done = std::count_if(threads, threads + count,
                         [](const Thread& one) { return one.state == State::kDone; });
    require(done == 0 || done == count, "only some threads of a block reached a barrier");
  }
  std::free(shared);
}

void* shared_memory() { return shared; }

bool is_shared(const void* pointer, size_t bytes) {
  return pointer >= shared && static_cast<const char*>(pointer) + bytes <= shared + shared_size;
}

void meet_block() { stop_at(State::kAtBarrier); }

void meet_warp(void* operands, Instruction instruction) {
  current().operands = operands;
  current().instruction = instruction;
  stop_at(State::kAtInstruction);
}

void start_copy(void* to, const void* bytes) {
  Copy& copy = current().copies.emplace_back(Copy{to, current().committed, {}});
  std::memcpy(copy.bytes, bytes, 16);
  std::memset(to, 0xff, 16);
}

void commit_copies() { ++current().committed; }

void wait_copies(size_t pending) {
  std::vector<Copy>& copies = current().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->set + pending < current().committed; ++copy) {
    std::memcpy(copy->to, copy->bytes, 16);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
