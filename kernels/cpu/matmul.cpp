#include "matmul.h"

#include "integer_tiles.h"
#include "matrix_tiles.h"

namespace headway {
namespace {

constexpr int kTaskPanels = 4;             // Also the most weight streams a tile reads at once.
constexpr int64_t kBandBytes = 384 << 10;  // The input rows of a task should stay in L2.
constexpr int64_t kStreamAheadBytes = 32 * kPanel;  // Prefetch distance when memory is the limit.

// Fewer rows leave registers for more panels, and parallel streams read memory faster.
template <class Tiles>
constexpr int tile_panels(int rows) {
  int panels = kTaskPanels;
  while (panels > 1 && 2 * rows * panels > Tiles::kRegisters) panels /= 2;
  return panels;
}

// Cuts `total` into the fewest parts of at most `most`, as evenly as possible.
struct Split {
  int64_t total, parts;
  Split(int64_t total, int64_t most) : total(total), parts(ceil_div(total, most)) {}
  int64_t begin(int64_t part) const { return total * part / parts; }
  int64_t size(int64_t part) const { return begin(part + 1) - begin(part); }
};

// Some consecutive rows of one product.
struct Band {
  const Product* product;
  int64_t first, rows;
};

template <class Tiles>
void gather_band(const Band& band, float* tiles) {
  const Product& product = *band.product;
  const int64_t depth = product.weights.depth;
  const Split split(band.rows, kTileRows);
  for (int64_t tile = 0; tile < split.parts; ++tile) {
    const int64_t rows = split.size(tile), first = split.begin(tile);
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t row = band.first + first + r;
      const float* from = product.in + (product.in_rows ? product.in_rows[row] : row) * depth;
      Tiles::gather(from, product.weights, r, rows, tiles + first * Tiles::row_floats(depth));
    }
  }
}

// A NaN fails each comparison, and so passes the clamp.
Vec swiglu(Vec gate, Vec up, Clamp clamp) {
  if (clamp.limit == 0) return gate / (1.0f + exp(-gate)) * up;
  const Vec limit = splat(clamp.limit);
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up;
  up = up < -limit ? -limit : up;
  return gate / (1.0f + exp(-gate * clamp.alpha)) * (up + 1.0f);
}

// It takes a copy, whose fields the compiler need not read again after each store.
void write_tile(const Product product, const Vec* sums, int64_t first_row, int rows,
                int64_t first_panel, int panels) {
  const int64_t columns = product.weights.columns;
  const float* bias = product.weights.bias;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    float* out = product.out_row(row);
    int64_t column = first_panel * product.weights.panel_columns();
    const auto biased = [&](Vec v, int64_t first_bias) {
      return bias && column < columns ? v + load(bias + first_bias + column, columns - column) : v;
    };
    const auto write = [&](Vec v) {
      const int64_t left = columns - column;
      v *= product.scale;
      store(out + column, product.accumulate ? load(out + column, left) + v : v, left);
      column += kLanes;
    };
    for (int p = 0; p < panels; ++p, sums += 2) {
      if (product.weights.gated) {
        write(swiglu(biased(sums[0], 0), biased(sums[1], columns), product.clamp));
      } else {
        write(biased(sums[0], 0));
        write(biased(sums[1], 0));
      }
    }
  }
}

// Every tile of a band against some panels, whose weights `Tiles` reads from `w`.
template <class Tiles>
void multiply_panels(const Band& band, const float* tiles, int64_t panel, int panels,
                     const char* w) {
  constexpr int kShared = tile_panels<Tiles>(kTileRows);
  const Weights& weights = band.product->weights;
  const Split split(band.rows, kTileRows);
  const int64_t panel_bytes = weights.panel_bytes(), depth = weights.depth;
  // Memory is the limit while the rows are few enough to leave room for a second panel.
  const bool streams = tile_panels<Tiles>(band.rows) > 1;
  const auto stored = reinterpret_cast<uintptr_t>(weights.panel(panel));
  for (int64_t tile = 0; tile < split.parts; ++tile) {
    const int64_t first = split.begin(tile), height = split.size(tile);
    // With more rows, each tile fetches its share of the next panels while it works on these.
    const int64_t lead =
        streams ? kStreamAheadBytes : panels * panel_bytes + panel_bytes * tile / split.parts;
    const Prefetch ahead{stored + lead, split.parts};
    const float* x = tiles + first * Tiles::row_floats(depth);
    for (int64_t row = first; row < first + height; ++row) {
      const float* out = band.product->out_row(band.first + row) + panel * weights.panel_columns();
      for (int i = 0; i < panels * weights.panel_columns(); i += kSpan)
        prefetch(uintptr_t(out + i));
    }
    Vec sums[std::max(kAccumulators, 2 * kTileRows)];
    with_constant<kTileRows>(height, [&](auto rows) {
      constexpr int kHeight = rows.value;
      if (panels == 1) return Tiles::template multiply<kHeight, 1>(x, w, depth, ahead, sums);
      if (panels == kShared)
        return Tiles::template multiply<kHeight, kShared>(x, w, depth, ahead, sums);
      Tiles::template multiply<kHeight, tile_panels<Tiles>(kHeight)>(x, w, depth, ahead, sums);
    });
    write_tile(*band.product, sums, band.first + first, height, panel, panels);
  }
}

template <class Tiles>
void multiply_band(const Band& band, const float* tiles, int64_t panel, int64_t end_panel) {
  const Weights& weights = band.product->weights;
  if constexpr (kUnpacks<Tiles>) {
    if (band.rows > (Tiles::kLeastTiles - 1) * kTileRows) {
      for (; panel < end_panel; ++panel) {
        const char* unpacked = Tiles::unpack(weights.panel(panel), weights.depth);
        multiply_panels<typename Tiles::Unpacked>(band, tiles, panel, 1, unpacked);
      }
    }
  }
  const int widest = tile_panels<Tiles>(std::min<int64_t>(band.rows, kTileRows));
  while (panel < end_panel) {
    const int panels = end_panel - panel >= widest ? widest : 1;
    multiply_panels<Tiles>(band, tiles, panel, panels, weights.panel(panel));
    panel += panels;
  }
}

template <class Tiles>
void multiply_with(Pool& pool, const std::vector<Product>& products) {
  const Weights& shape = products[0].weights;
  const int64_t row_floats = Tiles::row_floats(shape.depth);
  const int64_t band_rows =
      std::max<int64_t>(1, kBandBytes / (4 * row_floats * kTileRows)) * kTileRows;
  std::vector<Band> bands;
  int64_t work = 0;
  for (const Product& product : products) {
    const Split split(product.rows, band_rows);
    for (int64_t i = 0; i < split.parts; ++i)
      bands.push_back({&product, split.begin(i), split.size(i)});
    work += product.rows * shape.panels() * kPanel * shape.depth;
  }
  const int64_t band_tasks = ceil_div(shape.panels(), kTaskPanels);
  pool.run(bands.size() * band_tasks, work, [&](Tasks& tasks) {
    thread_local Scratch scratch;
    float* tiles = scratch.floats(band_rows * row_floats);
    const Band* gathered = nullptr;
    for (int64_t task; tasks.next(task);) {
      const Band& band = bands[task / band_tasks];
      if (gathered != &band) gather_band<Tiles>(*(gathered = &band), tiles);
      const int64_t panel = task % band_tasks * kTaskPanels;
      multiply_band<Tiles>(band, tiles, panel, std::min(panel + kTaskPanels, shape.panels()));
    }
  });
}

void multiply_bfloat16(Pool& pool, const std::vector<Product>& products) {
  if (!products[0].weights.rounds_inputs) return multiply_with<Bf16Tiles<false>>(pool, products);
  if constexpr (kBuiltDots.bfloat16) {
    if (dots.bfloat16) return multiply_with<Bf16DotTiles>(pool, products);
  }
  multiply_with<Bf16Tiles<true>>(pool, products);
}

template <class Group>
void multiply_integers(Pool& pool, const std::vector<Product>& products) {
#if defined(HEADWAY_NEON)
  if (dots.matrix && products[0].weights.rounds_inputs)
    return multiply_with<MatrixTiles<Group>>(pool, products);
#endif
  if constexpr (kBuiltDots.integer) {
    if (dots.integer && products[0].weights.rounds_inputs)
      return multiply_with<IntegerTiles<Group, Int8Inputs>>(pool, products);
  }
  if constexpr (kDotsPairs) {
    if (dots.integer) return multiply_with<IntegerTiles<Group, Int16Inputs<true>>>(pool, products);
  }
  multiply_with<UnpackingTiles<Group>>(pool, products);
}

}  // namespace

void multiply(Pool& pool, const std::vector<Product>& products) {
  if (products.empty()) return;
  switch (products[0].weights.format) {
    case Format::kBfloat16:
      return multiply_bfloat16(pool, products);
    case Format::kInt8:
      return multiply_integers<Int8Group>(pool, products);
    case Format::kInt4:
      return multiply_integers<Int4Group>(pool, products);
    case Format::kMxfp4:
      return multiply_with<Mxfp4Tiles>(pool, products);
    case Format::kFp8:
      return multiply_with<Fp8Tiles>(pool, products);
  }
}

}  // namespace headway
