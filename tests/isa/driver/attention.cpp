#include "attention.h"

#include <limits>

#include "driver.h"
#include "latent.h"

namespace headway {
namespace {

constexpr int kLengths[] = {1, 6, 23, 53}, kLongest = 53;

template <class T>
constexpr int kType = std::is_same_v<T, float>  ? 0
                      : std::is_same_v<T, Bf16> ? 1
                                                : 2;

// Feeds the sequences side by side, in chunks that grow from one row, which gives every tile
// height. With a window come sinks, partial rotary embedding and freed blocks.
template <class T>
void run_cache(Pool& pool, int heads, int kv_heads, int head_size, int block_size, int window) {
  const int each = ceil_div(kLongest, block_size), blocks = each * std::size(kLengths);
  const T unwritten = narrowed<T>(std::numeric_limits<float>::quiet_NaN());
  std::vector<T> memory(blocks * 2 * kv_heads * block_size * head_size + kSpan, unwritten);
  const KvCache<T> cache{memory.data(), kv_heads, block_size, head_size};
  const int rotary_size = window ? round_up(head_size / 2, 2) : head_size;
  const Floats rotation = draw_floats(kLongest * rotary_size), sinks = draw_floats(heads, 30);
  const auto named = [&](const char* kernel, int start) {
    return name(kernel, {{"kv_type", kType<T>},
                         {"heads", heads},
                         {"kv_heads", kv_heads},
                         {"head_size", head_size},
                         {"block_size", block_size},
                         {"window", window},
                         {"start", start}});
  };

  for (int start = 0, chunk = 1; start < kLongest; start += chunk++) {
    Ints row_starts{0}, positions, block_starts{0}, block_ids;
    for (int s = 0; s < int(std::size(kLengths)); ++s) {
      if (start >= kLengths[s]) continue;
      for (int p = start; p < std::min(start + chunk, kLengths[s]); ++p) positions.push_back(p);
      for (int b = 0; b < each; ++b) {
        const bool freed = window && (b + 1) * block_size <= start - window + 1;
        block_ids.push_back(freed ? -1 : blocks - 1 - b * int(std::size(kLengths)) - s);
      }
      row_starts.push_back(positions.size());
      block_starts.push_back(block_ids.size());
    }
    const Sequences sequences{int64_t(row_starts.size()) - 1,
                              row_starts.data(),
                              positions.data(),
                              block_starts.data(),
                              block_ids.data(),
                              window};
    Floats qkv = draw_floats(positions.size() * (heads + 2 * kv_heads) * head_size, 8);
    Floats out(positions.size() * heads * head_size);
    rotate_and_cache(pool, qkv.data(), heads, rotation.data(), rotary_size, sequences, cache);
    attend(pool, qkv.data(), heads, 0.3f, window ? sinks.data() : nullptr, sequences, cache,
           out.data());
    print(named("rotate_and_cache", start), qkv);
    print(named("attend", start), out);
  }
  // The cache travels between ranks, so its layout is the same for every instruction set.
  print(named("rotate_and_cache stored", 0), memory);
}

// The last of a few rows holds an infinity, and the one before it a NaN, in a value. The
// first two lie beyond the normal numbers of float16.
template <class T>
void run_not_finite(Pool& pool) {
  constexpr int kRows = 7, kSize = 6;
  std::vector<T> memory(2 * kRows * kSize + kSpan);
  const KvCache<T> cache{memory.data(), 1, kRows, kSize};
  const Ints row_starts{0, kRows}, positions{0, 1, 2, 3, 4, 5, 6}, block_starts{0, 1}, block_ids{0};
  const Sequences sequences{1, row_starts.data(), positions.data(), block_starts.data(),
                            block_ids.data()};
  const Floats rotation = draw_floats(kRows * kSize);
  Floats qkv = draw_floats(kRows * 3 * kSize), out(kRows * kSize);
  for (int i = 0; i < 3 * kSize; ++i) {
    qkv[i] *= 1e-5f;
    qkv[3 * kSize + i] *= 1e6f;
  }
  qkv.back() = std::numeric_limits<float>::infinity();
  qkv[(kRows - 1) * 3 * kSize - 1] = std::numeric_limits<float>::quiet_NaN();
  rotate_and_cache(pool, qkv.data(), 1, rotation.data(), kSize, sequences, cache);
  attend(pool, qkv.data(), 1, 0.3f, nullptr, sequences, cache, out.data());
  print(name("attend extreme", {{"kv_type", kType<T>}}), out);
}

// Two sequences, of which the longer has more than one stretch of positions and slice of rows.
template <class T>
void run_latent(Pool& pool, int count, int rank) {
  constexpr int kRows = 75, kShort = 4, kBlockSize = 40, kPlain = 5, kRotary = 6, kValue = 9;
  const Stack key_up(pool, count, rank, kPlain, false, Format::kBfloat16);
  const Stack value_up(pool, count, kValue, rank, false, Format::kBfloat16);
  const LatentHeads heads{count, kRotary, key_up.weights, value_up.weights, 0.3f};
  const Ints row_starts{0, kShort, kRows}, block_starts{0, 1, 3}, block_ids{1, 2, 0};
  Ints positions(kRows);
  for (int row = 0; row < kRows; ++row) positions[row] = row < kShort ? row : row - kShort;
  const Sequences sequences{2, row_starts.data(), positions.data(), block_starts.data(),
                            block_ids.data()};
  const Floats queries = draw_floats(kRows * count * heads.query_size(), 8);
  const Floats latents = draw_floats(kRows * heads.width(), 4),
               rotation = draw_floats(kRows * kRotary);
  const T unwritten = narrowed<T>(std::numeric_limits<float>::quiet_NaN());
  std::vector<T> cache(3 * kBlockSize * heads.width(), unwritten);
  Floats out(kRows * count * kValue);
  attend_latent(
      pool, heads,
      {sequences, kBlockSize, queries.data(), latents.data(), rotation.data(), out.data()},
      cache.data());
  const std::string label =
      name("attend_latent", {{"kv_type", kType<T>}, {"heads", count}, {"rank", rank}});
  print(label, out);
  print(label + " stored", cache);
}

}  // namespace

void run_attention(Pool& pool) {
  constexpr int kShapes[][3] = {{1, 1, 2}, {6, 2, 12}, {2, 2, 38}, {7, 1, 64}};
  for (const auto& [heads, kv_heads, head_size] : kShapes) {
    for (int block_size : {1, 5, 16, 37}) {
      for (int window : {0, 19}) {
        run_cache<float>(pool, heads, kv_heads, head_size, block_size, window);
        run_cache<Bf16>(pool, heads, kv_heads, head_size, block_size, window);
        run_cache<F16>(pool, heads, kv_heads, head_size, block_size, window);
      }
    }
  }
  run_cache<Bf16>(pool, 2, 1, 256, 16, 19);
  run_cache<Bf16>(pool, 41, 1, 6, 5, 0);  // Runs of as many queries as there may be.
  for (int heads : {1, 14, 35}) {
    run_latent<float>(pool, heads, 25);
    run_latent<Bf16>(pool, heads, 48);
    run_latent<F16>(pool, heads, 25);
  }
  run_not_finite<float>(pool);
  run_not_finite<Bf16>(pool);
  run_not_finite<F16>(pool);
}

}  // namespace headway
