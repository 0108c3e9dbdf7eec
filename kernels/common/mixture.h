// The options of `route`, `locate` and `experts`, which headway/ops/interface.py defines.
#pragma once

#include <cstdint>

namespace headway {

constexpr int kMaxGroups = 32;       // On a GPU, each group of experts has one lane of a warp.
constexpr float kLeastSum = 1e-20f;  // Added to a sum of sigmoids, which can underflow.

struct RoutingRule {
  bool normalise = true;  // Whether a token's shares are divided by their sum.
  bool sigmoid = false;   // In place of a softmax.
  int groups = 1, top_groups = 1;
  float scale = 1;
};

struct Places {
  const int32_t* table;  // [ways, experts]
  int ways, experts, ranks;
  int way;
  bool by_row;
  int64_t *by_expert, *by_rank;  // [experts] and [ranks]
};

// With a limit of 0, the activation is plain SwiGLU.
struct Clamp {
  float limit = 0, alpha = 1;
};

}  // namespace headway
