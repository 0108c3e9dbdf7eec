// A stack of its own for each emulated thread.
#pragma once

namespace emulator {

class Fiber {
 public:
  // Runs the fiber until it yields. The first call starts `entry`, which must never return.
  void resume(void (*entry)());
  // From inside the fiber: goes back to whoever resumed it.
  void yield();

 private:
  void *inside_[5], *outside_[5];
  bool started_ = false;
};

}  // namespace emulator
