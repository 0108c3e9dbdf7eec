// Loops that do nothing but arithmetic, or nothing but reading: the machine's limits.
#pragma once

#include <cstdint>

#include "pool.h"

namespace headway {

// Has all threads run `rounds` rounds of independent multiply-adds. Returns the FLOP count.
double burn_flops(Pool& pool, int64_t rounds);

// Has the threads read `data` once, each as `streams` interleaved streams. Returns the bytes read.
double read_memory(Pool& pool, const float* data, int64_t count, int streams);

}  // namespace headway
