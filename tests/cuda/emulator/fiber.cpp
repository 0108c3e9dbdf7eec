// swapcontext makes a system call at each switch, and AddressSanitizer intercepts longjmp. GCC's
// built-in jumps do neither, on any processor.
#include "fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include "block.h"

namespace emulator {
namespace {

constexpr size_t kStackBytes = 256 << 10;

// The jump may not be in the function that set its target.
[[noreturn]] __attribute__((noinline)) void jump(void** target) { __builtin_longjmp(target, 1); }

__attribute__((noinline)) void start(void (*entry)()) {
  static size_t stagger = 0;  // Or the tops of all stacks would fight over the same cache sets.
  stagger = (stagger + 1088) % (64 << 10);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  require(context.uc_stack.ss_sp != MAP_FAILED, "no memory for a thread's stack");
  context.uc_stack.ss_size = kStackBytes - stagger;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
  setcontext(&context);
}

}  // namespace

void Fiber::resume(void (*entry)()) {
  if (__builtin_setjmp(outside_)) return;
  if (started_) jump(inside_);
  started_ = true;
  start(entry);
}

void Fiber::yield() {
  if (!__builtin_setjmp(inside_)) jump(outside_);
}

}  // namespace emulator
