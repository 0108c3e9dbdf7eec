// Chooses and scores one token for each row of logits. headway/ops/draws.py defines the fields.
#pragma once

#include <cstdint>

#include "pool.h"

namespace headway {

constexpr int64_t mask_words(int64_t vocabulary) { return (vocabulary + 31) / 32; }

struct Draws {
  // One of each per row.
  const float *temperature, *top_p, *min_p;
  const double* noise;
  const int32_t *top_k, *given, *alternatives;
  // Row r's edits are [edit_starts[r], edit_starts[r + 1]).
  const int32_t *edit_starts, *edit_ids;
  const float *edit_penalties, *edit_shifts;
  // Row r may take the tokens whose bits are set in masks[mask_rows[r]]; any token if that is -1.
  const int32_t *mask_rows, *masks;
};

struct Drawn {
  int32_t* ids;
  float* logprobs;
  int64_t top_width;
  int32_t* top_ids;  // [rows, top_width]
  float* top_logprobs;
};

void sample(Pool& pool, const float* logits, int64_t rows, int64_t vocabulary, const Draws& draws,
            const Drawn& drawn);

}  // namespace headway
