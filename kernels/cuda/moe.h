// The expert layer. A slot is one (token, choice) pair: slot = token * top_k + choice.
#pragma once

#include "matmul.h"

namespace headway {

constexpr int kMaxOwnExperts = 4096;  // Their counters share one block's memory.

// `route` in headway/ops/interface.py defines the choice.
struct Routing {
  const float* scores;  // [tokens, experts]
  const float* bias;    // [experts], or null.
  int tokens, experts, top_k;
  RoutingRule rule;
  int32_t* ids;  // [tokens, top_k]
  float* shares;
};

void route(cudaStream_t stream, const Routing& routing);

void locate(cudaStream_t stream, const Places& places, int tokens, int top_k, int32_t* ids);

// The experts that one rank holds: ids first, first + 1, ..., as stacks of matrices.
struct Experts {
  Weights gate_up, down;
  int first, count;
  Clamp clamp;
};

// Enough tiles for any routing of this many slots, so that no count has to reach the host.
struct TilePlan {
  int rows, count;
};

TilePlan plan_tiles(int slots, int experts);

struct ExpertScratch {
  TilePlan plan;
  Tile* tiles;
  int32_t *slots, *sources;  // The rank's own slots, sorted by expert, and their tokens.
  Bf16 *x, *inner;           // A row for each token, and for each slot.
};

// out[slot] = the MLP of expert ids[slot] on x[token]. Slots of other ranks' experts are untouched.
void run_experts(cudaStream_t stream, const Experts& experts, const float* x, const int32_t* ids,
                 int tokens, int top_k, const ExpertScratch& scratch, float* out);

// x[token] *= sigmoid(scores[token]), which is one score, or one for each column.
void gate(cudaStream_t stream, const float* scores, bool by_column, int tokens, int width,
          float* x);

// hidden[token] += scale * sum of shares[slot] * outputs[slot], always in the order of choice.
void combine(cudaStream_t stream, const float* outputs, const float* shares, float scale,
             int tokens, int top_k, int width, float* hidden);

}  // namespace headway
