// The expert layer. A slot is one (token, choice) pair: slot = token * top_k + choice.
#pragma once

#include "matmul.h"

namespace headway {

struct Routing {
  int64_t experts, top_k;
  RoutingRule rule;
  const float* bias;  // [experts], or null. It steers the choice, and never enters a share.
};

// With p the softmax or the sigmoid of a row of scores [tokens, experts]: the top_k experts by
// p + bias, best first (ties to the lower id), and their p as shares.
void route(Pool& pool, const Routing& routing, const float* scores, int64_t tokens, int32_t* ids,
           float* shares);

void locate(const Places& places, int64_t tokens, int64_t top_k, int32_t* ids);

// The experts that one rank holds: ids first, first + 1, ..., as stacks of matrices.
struct Experts {
  Weights gate_up, down;
  int64_t first, count;
  Clamp clamp;
};

// out[slot] = the MLP of expert ids[slot] on x[token]. Slots of other ranks' experts are untouched.
void run_experts(Pool& pool, const Experts& experts, const float* x, const int32_t* ids,
                 int64_t tokens, int64_t top_k, float* out);

// x[token] *= sigmoid(scores[token])
void gate(Pool& pool, const float* scores, int64_t tokens, int64_t width, float* x);

// The same with a score for each element, as gated attention has.
void gate_elements(Pool& pool, const float* scores, int64_t rows, int64_t width, float* x);

// hidden[token] += scale * sum of shares[slot] * outputs[slot], always in the order of choice.
void combine(Pool& pool, const float* outputs, const float* shares, float scale, int64_t tokens,
             int64_t top_k, int64_t width, float* hidden);

}  // namespace headway
