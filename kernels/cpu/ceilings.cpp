#include "ceilings.h"

#include "vec.h"

namespace headway {
namespace {

constexpr int kTasksPerThread = 32;

// Makes the compiler compute `v`.
void keep(Vec v) {
  volatile Vec kept = v;
  (void)kept;
}

}  // namespace

double burn_flops(Pool& pool, int64_t rounds) {
  constexpr int kChains = std::max(kAccumulators, 12);
  const int64_t tasks = pool.threads() * kTasksPerThread, each = rounds / kTasksPerThread;
  pool.for_each(tasks, tasks * each, [&](int64_t task) {
    const Vec factor = splat(0.5f / (task + 1));
    Vec chains[kChains];
  UNROLL for (int c = 0; c < kChains; ++c) chains[c] = splat(c);
    for (int64_t i = 0; i < each; ++i) {
      UNROLL for (int c = 0; c < kChains; ++c) chains[c] = fma(chains[c], factor, factor);
    }
    UNROLL for (int c = 0; c < kChains; ++c) keep(chains[c]);
  });
  return 2.0 * kLanes * kChains * each * tasks;
}

double read_memory(Pool& pool, const float* data, int64_t count, int streams) {
  const int64_t tasks = pool.threads() * kTasksPerThread;
  const int64_t length = count / (tasks * streams * kSpan) * kSpan;
  pool.for_each(tasks, count, [&](int64_t task) {
    const float* own = data + task * streams * length;
    Bits seen{};
    for (int64_t i = 0; i < length; i += kSpan) {
      for (int s = 0; s < streams; ++s) {
        const float* line = own + s * length + i;
        __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(line) + 1024), 0, 2);
        UNROLL for (int v = 0; v < kSpanVecs; ++v) seen |= read_as<Bits>(line + v * kLanes);
      }
    }
    keep(Vec(seen));
  });
  return 4.0 * tasks * streams * length;
}

}  // namespace headway
