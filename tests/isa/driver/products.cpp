#include <limits>

#include "dots.h"
#include "driver.h"
#include "matmul.h"

namespace headway {
namespace {

// Every height of a lone tile, then several tiles. The inputs must not follow the instruction set.
constexpr int kMostRows = 26;
static_assert(kMostRows > 2 * kTileRows);

// One kind of tile. Its label goes into the names of its outputs.
struct Kind {
  const char* label;
  Format format;
  bool rounds_inputs = false;
};

int depth_for(Format format, int least) {
  return format == Format::kMxfp4 ? round_up(least, kMxfp4Block) : least;
}

void run_product(Pool& pool, Kind kind, Weights weights, const Floats& x, bool accumulate,
                 const std::string& suffix = "") {
  const int64_t rows = x.size() / weights.depth;
  Floats out = draw_floats(rows * weights.columns);
  const float scale = accumulate ? 0.9f : 1;
  multiply(pool, {{weights, x.data(), out.data(), rows, nullptr, nullptr, scale, accumulate}});
  print(name((kind.label + suffix).c_str(), {{"format", int(weights.format)},
                                             {"biased", weights.bias != nullptr},
                                             {"gated", weights.gated},
                                             {"accumulate", accumulate},
                                             {"rows", rows},
                                             {"columns", weights.columns},
                                             {"depth", weights.depth}}),
        out);
}

void run_shape(Pool& pool, int64_t columns, int64_t depth, bool gated, Kind kind) {
  const Format format = kind.format;
  const Stack stack(pool, 1, columns, depth, gated, format, false, kind.rounds_inputs);
  for (int rows = 1; rows <= kMostRows; ++rows) {
    run_product(pool, kind, stack.weights, draw_floats(rows * depth), false);
    if (!gated) run_product(pool, kind, stack.weights, draw_floats(rows * depth), true);
  }
  const Stack biased(pool, 1, columns, depth, gated, format, true, kind.rounds_inputs);
  run_product(pool, kind, biased.weights, draw_floats(3 * depth), !gated);
  if (gated || kind.rounds_inputs || (format != Format::kBfloat16 && format != Format::kInt8))
    return;
  Ints ids(columns);
  for (int i = 0; i < columns; ++i) ids[i] = columns - 1 - i;
  Floats out(columns * depth);
  embed(pool, stack.weights, ids.data(), columns, 1.5f, out.data());
  print(name("embed", {{"format", int(format)}, {"columns", columns}, {"depth", depth}}) + " " +
            kind.label,
        out);
}

// A row each of zeros, of denormals, of values beyond the range of exp, and with one bad value.
void run_extremes(Pool& pool, bool gated, Kind kind) {
  const Format format = kind.format;
  const int depth = depth_for(format, 70);
  using Limits = std::numeric_limits<float>;
  Floats x;
  for (float scale : {0.0f, 1e-39f, 1e-29f, 1e-16f, 300.0f, 1e30f, 1.0f, 1.0f}) {
    for (float value : draw_floats(depth, scale)) x.push_back(value);
  }
  x[6 * depth + 3] = Limits::infinity();
  x[7 * depth + 66] = Limits::quiet_NaN();
  const Stack stack(pool, 1, 37, depth, gated, format, false, kind.rounds_inputs);
  run_product(pool, kind, stack.weights, x, false, " extreme");
}

void run_kind(Pool& pool, Kind kind) {
  const Format format = kind.format;
  // 165 columns make a whole task, a whole panel and a ragged one at the widest vectors.
  constexpr int kShapes[][2] = {{1, 1}, {165, 75}, {32, 128}, {19, 7}, {7, 203}};
  for (bool gated : {false, true}) {
    for (const auto& [columns, depth] : kShapes) {
      run_shape(pool, columns, depth_for(format, depth), gated, kind);
    }
    run_extremes(pool, gated, kind);
  }
  const int deep = depth_for(format, 4100);  // So that the rows fall into several bands.
  const Stack stack(pool, 1, 9, deep, false, format, false, kind.rounds_inputs);
  run_product(pool, kind, stack.weights, draw_floats(50 * deep), false);
  const int shallow = depth_for(format, 75);  // So that one band has tiles enough to unpack for.
  const Stack wide(pool, 1, 37, shallow, false, format, false, kind.rounds_inputs);
  run_product(pool, kind, wide.weights, draw_floats(7 * 12 * shallow), false);
}

// The reference build keeps its dot products, so the tiles that do without must give their bits.
void use([[maybe_unused]] Dots wanted) {
#if !defined(HEADWAY_REFERENCE)
  dots = wanted;
#endif
}

}  // namespace

void run_products(Pool& pool) {
  for (Format format :
       {Format::kBfloat16, Format::kInt8, Format::kInt4, Format::kMxfp4, Format::kFp8}) {
    run_kind(pool, {"multiply", format});
  }
  for (Format format : {Format::kBfloat16, Format::kInt8, Format::kInt4})
    run_kind(pool, {"multiply rounded", format, true});
  use({kBuiltDots.integer});
  for (Format format : {Format::kInt8, Format::kInt4})
    run_kind(pool, {"multiply rounded without matrices", format, true});
  use({});
  for (Format format : {Format::kInt8, Format::kInt4})
    run_kind(pool, {"multiply without dots", format});
  for (Format format : {Format::kBfloat16, Format::kInt8, Format::kInt4})
    run_kind(pool, {"multiply rounded without dots", format, true});
  use(kBuiltDots);
}

}  // namespace headway
