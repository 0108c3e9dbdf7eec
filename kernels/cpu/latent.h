// Latent attention, which `latent_attention` in headway/ops/interface.py defines.
//
// No key or value is ever made. A query goes through `key_up` into the latents' space, attends to
// the latents themselves, and its result leaves through `value_up`. Prefill and decode both do so,
// and therefore give the same bits.
#pragma once

#include "../common/sequences.h"
#include "matmul.h"

namespace headway {

struct LatentHeads {
  int64_t count, rotary_size;
  Weights key_up, value_up;  // Stacks of [rank, plain size] and [value size, rank], one for a head.
  float scale;

  int64_t rank() const { return key_up.columns; }
  int64_t width() const { return rank() + rotary_size; }  // Of a latent.
  int64_t query_size() const { return key_up.depth + rotary_size; }
};

struct LatentBatch {
  Sequences sequences;
  int64_t block_size;
  const float* queries;   // [rows, heads, query_size]
  const float* latents;   // [rows, width]
  const float* rotation;  // [positions, rotary_size]
  float* out;             // [rows, heads, value size]
};

// `cache` is [blocks, block_size, width].
template <class T>
void attend_latent(Pool& pool, const LatentHeads& heads, const LatentBatch& batch, T* cache,
                   int stages = kBothStages);

}  // namespace headway
