// The sequences of a batch, in host memory.
#pragma once

#include <algorithm>
#include <cstdint>

namespace headway {

// The stages of attention, as bits. Between two calls, the cache can take other ranks' rows.
constexpr int kCache = 1, kAttend = 2, kBothStages = kCache | kAttend;

// Sequence s owns rows [row_starts[s], row_starts[s + 1]), which have consecutive positions. Its
// blocks are listed from block_ids[block_starts[s]] on.
struct Sequences {
  int64_t count;
  const int32_t *row_starts, *positions, *block_starts, *block_ids;
  int window = 0;  // How many positions a row sees, its own included; 0 for all.

  // Those of a row's sequence.
  const int32_t* blocks_of(int64_t row) const {
    const int32_t* ends = row_starts + 1;
    return block_ids + block_starts[std::upper_bound(ends, ends + count, row) - ends];
  }

  // The first position that a row sees. Blocks that end before it may have been freed.
  int64_t first_seen(int64_t row) const {
    return window > 0 && positions[row] >= window ? positions[row] - window + 1 : 0;
  }
};

}  // namespace headway
