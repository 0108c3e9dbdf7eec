#include "moe.h"

#include <algorithm>

#include "operands.h"

namespace headway {
namespace {

constexpr int kRouteWarps = 4, kLocateThreads = 256, kSortThreads = 512, kRowThreads = 256;

// A warp's softmax over score_of(0), ..., score_of(n - 1). Lane i reads those at i, i + 32, ...
struct Softmax {
  float best = -INFINITY, total = 0;

  template <class Score>
  __device__ Softmax(int n, Score score_of) {
    const int lane = threadIdx.x % kWarp;
    for (int i = lane; i < n; i += kWarp) best = fmaxf(best, score_of(i));
    best = reduce_lanes(best, Max{});
    for (int i = lane; i < n; i += kWarp) total += expf(score_of(i) - best);
    total = reduce_lanes(total, Sum{});
  }
  __device__ float operator()(float score) const { return expf(score - best) / total; }
};

// A warp finds the top_k experts by merit_of(expert). Lane i writes choices i, i + 32, ...
template <class Merit>
__device__ void choose(const Routing& r, Merit merit_of, int32_t* ids) {
  const int lane = threadIdx.x % kWarp;
  Wide last = kAboveKeys;
  for (int choice = 0; choice < r.top_k; ++choice) {
    Wide next = 0;
    for (int e = lane; e < r.experts; e += kWarp) {
      const Wide key = key_of(merit_of(e), e);
      if (key < last && key > next) next = key;
    }
    last = reduce_lanes(next, Max{});
    if (lane == choice % kWarp) ids[choice] = index_of(last);
  }
}

// A bit for each of the groups whose best two experts have the largest sums. A lane takes a group.
template <class Merit>
__device__ uint32_t top_groups(const Routing& r, Merit merit_of) {
  const int lane = threadIdx.x % kWarp, size = r.experts / r.rule.groups;
  Wide key = 0;
  if (lane < r.rule.groups) {
    float best = -INFINITY, second = -INFINITY;
    for (int e = lane * size; e < (lane + 1) * size; ++e) {
      const float merit = merit_of(e);
      second = fmaxf(second, fminf(best, merit));
      best = fmaxf(best, merit);
    }
    key = key_of(best + second, lane);
  }
  uint32_t chosen = 0;
  for (int i = 0; i < r.rule.top_groups; ++i) {
    chosen |= 1u << index_of(reduce_lanes(chosen >> lane & 1 ? Wide{0} : key, Max{}));
  }
  return chosen;
}

__device__ void route_by_softmax(const Routing& r, const float* scores, int32_t* ids,
                                 float* shares) {
  const Softmax over_all(r.experts, [&](int e) { return scores[e]; });
  choose(r, [&](int e) { return r.bias ? over_all(scores[e]) + r.bias[e] : scores[e]; }, ids);
  // Normalised shares are the softmax of the chosen scores, which cannot become 0 / 0.
  const auto chosen = [&](int choice) { return scores[ids[choice]]; };
  const Softmax share = r.rule.normalise ? Softmax(r.top_k, chosen) : over_all;
  for (int choice = threadIdx.x % kWarp; choice < r.top_k; choice += kWarp) {
    shares[choice] = share(chosen(choice)) * r.rule.scale;
  }
}

__device__ void route_by_sigmoid(const Routing& r, const float* scores, int32_t* ids,
                                 float* shares) {
  const int lane = threadIdx.x % kWarp, size = r.experts / r.rule.groups;
  const auto merit_of = [&](int e) { return sigmoid(scores[e]) + (r.bias ? r.bias[e] : 0.0f); };
  const uint32_t groups = r.rule.groups > 1 ? top_groups(r, merit_of) : 1;
  choose(r, [&](int e) { return groups >> e / size & 1 ? merit_of(e) : -INFINITY; }, ids);
  float sum = 0;
  for (int choice = lane; choice < r.top_k; choice += kWarp) sum += sigmoid(scores[ids[choice]]);
  const float total = r.rule.normalise ? reduce_lanes(sum, Sum{}) + kLeastSum : 1.0f;
  for (int choice = lane; choice < r.top_k; choice += kWarp) {
    shares[choice] = sigmoid(scores[ids[choice]]) / total * r.rule.scale;
  }
}

// A warp for each token.
__global__ void route_kernel(const Routing r) {
  const int64_t token = blockIdx.x * kRouteWarps + threadIdx.x / kWarp;
  if (token >= r.tokens) return;
  const float* scores = r.scores + token * r.experts;
  int32_t* ids = r.ids + token * r.top_k;
  float* shares = r.shares + token * r.top_k;
  if (r.rule.sigmoid) {
    route_by_sigmoid(r, scores, ids, shares);
  } else {
    route_by_softmax(r, scores, ids, shares);
  }
}

// A thread for each slot.
__global__ void locate_kernel(const Places places, int tokens, int top_k, int32_t* ids) {
  const int slot = blockIdx.x * kLocateThreads + threadIdx.x;
  if (slot >= tokens * top_k) return;
  const int32_t expert = ids[slot];
  ids[slot] = -1;
  if (expert < 0 || expert >= places.experts) return;
  const int64_t way = (int64_t(places.way) + (places.by_row ? slot / top_k : 0)) % places.ways;
  const int32_t place = places.table[way * places.experts + expert];
  if (place < 0 || place / places.experts >= places.ranks) return;
  ids[slot] = place;
  atomicAdd(reinterpret_cast<Wide*>(places.by_expert + expert), Wide{1});
  atomicAdd(reinterpret_cast<Wide*>(places.by_rank + place / places.experts), Wide{1});
}

// One block's counting sort. The order within an expert varies from run to run, and is harmless:
// a row's result does not depend on its place in a tile.
__device__ void sort_slots(const Experts& experts, const int32_t* ids, int slots, int top_k,
                           const ExpertScratch& scratch) {
  int *counts = shared_memory<int>(), *next = counts + experts.count;
  const int thread = threadIdx.x, tile_rows = scratch.plan.rows;
  const auto for_each_own_slot = [&](auto visit) {
    for (int slot = thread; slot < slots; slot += kSortThreads) {
      const uint32_t expert = uint32_t(ids[slot]) - uint32_t(experts.first);
      if (expert < uint32_t(experts.count)) visit(slot, expert);
    }
  };
  for (int e = thread; e < experts.count; e += kSortThreads) counts[e] = 0;
  for (int t = thread; t < scratch.plan.count; t += kSortThreads) scratch.tiles[t].rows = 0;
  __syncthreads();
  for_each_own_slot([&](int, int expert) { atomicAdd(counts + expert, 1); });
  __syncthreads();
  for (int e = thread; e < experts.count; e += kSortThreads) {
    int first = 0, tile = 0;
    for (int before = 0; before < e; ++before) {
      first += counts[before];
      tile += ceil_div(counts[before], tile_rows);
    }
    next[e] = first;
    for (int row = 0; row < counts[e]; row += tile_rows) {
      scratch.tiles[tile++] = {e, first + row, min(tile_rows, counts[e] - row)};
    }
  }
  __syncthreads();
  for_each_own_slot([&](int slot, int expert) {
    const int row = atomicAdd(next + expert, 1);
    scratch.slots[row] = slot;
    scratch.sources[row] = slot / top_k;
  });
}

// The first block sorts while the others round the tokens.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const Experts experts, const float* x, const int32_t* ids, int tokens, int top_k,
                const ExpertScratch scratch) {
  if (blockIdx.x == 0) {
    sort_slots(experts, ids, tokens * top_k, top_k, scratch);
  } else if (int(blockIdx.x) <= tokens) {
    narrow_row(x, blockIdx.x - 1, experts.gate_up.depth, scratch.x);
  }
}

__global__ void gate_kernel(const float* scores, bool by_column, int tokens, int width, float* x) {
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * kRowThreads + threadIdx.x;
  if (token >= tokens || column >= width) return;
  const int64_t element = token * width + column;
  x[element] *= sigmoid(scores[by_column ? element : token]);
}

__global__ void combine_kernel(const float* outputs, const float* shares, float scale, int tokens,
                               int top_k, int width, float* hidden) {
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * kRowThreads + threadIdx.x;
  if (token >= tokens || column >= width) return;
  float sum = 0;
  for (int choice = 0; choice < top_k; ++choice) {
    const int64_t slot = token * top_k + choice;
    sum = fmaf(shares[slot], outputs[slot * width + column], sum);
  }
  hidden[token * width + column] += sum * scale;
}

}  // namespace

void route(cudaStream_t stream, const Routing& routing) {
  const dim3 grid(ceil_div(bucket(routing.tokens), kRouteWarps));
  Launch{"route", stream, grid, kRouteWarps * kWarp}(route_kernel, routing);
}

void locate(cudaStream_t stream, const Places& places, int tokens, int top_k, int32_t* ids) {
  const dim3 grid(ceil_div(bucket(tokens) * top_k, kLocateThreads));
  Launch{"locate", stream, grid, kLocateThreads}(locate_kernel, places, tokens, top_k, ids);
}

TilePlan plan_tiles(int slots, int experts) {
  const int rows = tile_rows_for(ceil_div(slots, experts));
  return {rows,
          std::min(slots, slots / rows + experts)};  // An expert has one partial tile at most.
}

void run_experts(cudaStream_t stream, const Experts& experts, const float* x, const int32_t* ids,
                 int tokens, int top_k, const ExpertScratch& scratch, float* out) {
  Launch{"sort", stream, dim3(1 + bucket(tokens)), kSortThreads, 2 * experts.count * sizeof(int)}(
      sort_kernel, experts, x, ids, tokens, top_k, scratch);

  Product up{experts.gate_up, scratch.x, scratch.plan.rows, scratch.plan.count};
  up.tiles = scratch.tiles;
  up.sources = scratch.sources;
  up.inner = scratch.inner;
  up.clamp = experts.clamp;
  multiply(stream, up);

  Product down{experts.down, scratch.inner, scratch.plan.rows, scratch.plan.count};
  down.tiles = scratch.tiles;
  down.targets = scratch.slots;
  down.out = out;
  multiply(stream, down);
}

void gate(cudaStream_t stream, const float* scores, bool by_column, int tokens, int width,
          float* x) {
  const dim3 grid(bucket(tokens), ceil_div(width, kRowThreads));
  Launch{"gate", stream, grid, kRowThreads}(gate_kernel, scores, by_column, tokens, width, x);
}

void combine(cudaStream_t stream, const float* outputs, const float* shares, float scale,
             int tokens, int top_k, int width, float* hidden) {
  const dim3 grid(bucket(tokens), ceil_div(width, kRowThreads));
  Launch{"combine", stream, grid, kRowThreads}(combine_kernel, outputs, shares, scale, tokens,
                                               top_k, width, hidden);
}

}  // namespace headway
