#include "matmul.h"

#include <sys/mman.h>

namespace headway {
namespace {

constexpr int kRun = 8;                      // Units of depth in one unrolled stretch of a tile.
constexpr int kTaskPanels = 4;               // Also the most weight streams a tile reads at once.
constexpr int64_t kBandBytes = 384 << 10;    // The input rows of a task should stay in L2.
constexpr int64_t kStreamAheadBytes = 1024;  // Prefetch distance when weights are read only once.
constexpr int64_t kPanelRowBytes = kPanel * sizeof(Bf16);

// Fewer rows leave registers for more panels, and parallel streams read memory faster.
constexpr int tile_panels(int rows) {
  int panels = kTaskPanels;
  while (panels > 1 && 2 * rows * panels > kAccumulators) panels /= 2;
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

struct Prefetch {
  uintptr_t address;
  int64_t step;  // Bytes per unit of depth.
};

// x is [depth / kRun, Rows, kRun]. sums is [Rows, Panels, 2].
template <int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const float* x, const Bf16* w, int64_t depth,
                                             Prefetch ahead, Vec* sums) {
  Vec low[Rows][Panels], high[Rows][Panels];
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int p = 0; p < Panels; ++p) low[r][p] = high[r][p] = Vec{};
  }
  const int64_t stride = depth * kPanel;
  const auto advance = [&](int k) __attribute__((always_inline)) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      __builtin_prefetch(reinterpret_cast<void*>(ahead.address + p * stride * sizeof(Bf16)), 0, 2);
      const Bits pair = read_as<Bits>(w + p * stride + k * kPanel);
      const Vec w_low = Vec(pair << 16), w_high = Vec(pair & 0xffff0000u);
      UNROLL for (int r = 0; r < Rows; ++r) {
        fma_pair(x[r * kRun + k], w_low, w_high, low[r][p], high[r][p], Panels == 1 && r % 4 < 2);
      }
    }
    ahead.address += ahead.step;
  };
  for (int64_t run = depth / kRun; run > 0; --run, x += Rows * kRun, w += kRun * kPanel) {
    UNROLL for (int k = 0; k < kRun; ++k) advance(k);
  }
  for (int k = 0; k < depth % kRun; ++k) advance(k);
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int p = 0; p < Panels; ++p) {
      *sums++ = low[r][p];
      *sums++ = high[r][p];
    }
  }
}

// Copies a band's input into tile order. Rows 4 KiB apart would otherwise share one cache set.
void gather_band(const Band& band, float* tiles) {
  const Product& product = *band.product;
  const int64_t depth = product.weights.depth;
  const Split split(band.rows, kTileRows);
  for (int64_t tile = 0; tile < split.parts; ++tile) {
    const int64_t rows = split.size(tile), first = split.begin(tile);
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t row = band.first + first + r;
      const float* from = product.in + (product.in_rows ? product.in_rows[row] : row) * depth;
      float* to = tiles + first * round_up(depth, kSpan) + r * kRun;
      const int64_t whole = depth / kRun * kRun;
      for (int64_t k = 0; k < whole; k += kRun) std::memcpy(to + k * rows, from + k, 4 * kRun);
      std::copy(from + whole, from + depth, to + whole * rows);
    }
  }
}

void write_tile(const Product& product, const Vec* sums, int64_t first_row, int rows,
                int64_t first_panel, int panels) {
  const int64_t columns = product.weights.columns;
  for (int64_t row = first_row; row < first_row + rows; ++row) {
    float* out = product.out + (product.out_rows ? product.out_rows[row] : row) * columns;
    int64_t column = first_panel * product.weights.panel_columns();
    const auto write = [&](Vec v) {
      const int64_t left = columns - column;
      v *= product.scale;
      store(out + column, product.accumulate ? load(out + column, left) + v : v, left);
      column += kLanes;
    };
    for (int p = 0; p < panels; ++p, sums += 2) {
      if (product.weights.gated) {
        write(sums[0] / (1.0f + exp(-sums[0])) * sums[1]);
      } else {
        write(sums[0]);
        write(sums[1]);
      }
    }
  }
}

void multiply_band(const Band& band, const float* tiles, int64_t panel, int64_t end_panel) {
  const Weights& weights = band.product->weights;
  const Split split(band.rows, kTileRows);
  const int widest = split.parts == 1 ? tile_panels(band.rows) : tile_panels(kTileRows);
  const int64_t panel_bytes = weights.depth * kPanelRowBytes;
  while (panel < end_panel) {
    const int panels = end_panel - panel >= widest ? widest : 1;
    const Bf16* w = weights.data + panel * weights.depth * kPanel;
    const auto address = reinterpret_cast<uintptr_t>(w);
    for (int64_t tile = 0; tile < split.parts; ++tile) {
      // With several tiles, each fetches its share of the next panels while it works on these.
      const Prefetch ahead =
          split.parts == 1
              ? Prefetch{address + kStreamAheadBytes, kPanelRowBytes}
              : Prefetch{address + panels * panel_bytes + panel_bytes * tile / split.parts,
                         ceil_div(kPanelRowBytes, split.parts)};
      const float* x = tiles + split.begin(tile) * round_up(weights.depth, kSpan);
      Vec sums[kAccumulators];
      with_constant<kTileRows>(split.size(tile), [&](auto rows) {
        constexpr int kRows = rows.value, kShared = tile_panels(kTileRows);
        if (panels == 1) return multiply_tile<kRows, 1>(x, w, weights.depth, ahead, sums);
        if (panels == kShared) return multiply_tile<kRows, kShared>(x, w, weights.depth, ahead, sums);
        multiply_tile<kRows, tile_panels(kRows)>(x, w, weights.depth, ahead, sums);
      });
      write_tile(*band.product, sums, band.first + split.begin(tile), split.size(tile), panel, panels);
    }
    panel += panels;
  }
}

void ask_for_huge_pages([[maybe_unused]] const void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 2 << 20;
  const auto address = reinterpret_cast<int64_t>(data);
  const int64_t begin = round_up(address, kHugePage), end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace

void multiply(Pool& pool, const std::vector<Product>& products) {
  if (products.empty()) return;
  const Weights& shape = products[0].weights;
  const int64_t row_floats = round_up(shape.depth, kSpan);
  const int64_t band_rows = std::max<int64_t>(1, kBandBytes / (4 * row_floats * kTileRows)) * kTileRows;
  std::vector<Band> bands;
  int64_t work = 0;
  for (const Product& product : products) {
    const Split split(product.rows, band_rows);
    for (int64_t i = 0; i < split.parts; ++i) bands.push_back({&product, split.begin(i), split.size(i)});
    work += product.rows * shape.size();
  }
  const int64_t band_tasks = ceil_div(shape.panels(), kTaskPanels);
  pool.run(bands.size() * band_tasks, work, [&](Tasks& tasks) {
    thread_local Scratch scratch;
    float* tiles = scratch.floats(band_rows * row_floats);
    const Band* gathered = nullptr;
    for (int64_t task; tasks.next(task);) {
      const Band& band = bands[task / band_tasks];
      if (gathered != &band) gather_band(*(gathered = &band), tiles);
      const int64_t panel = task % band_tasks * kTaskPanels;
      multiply_band(band, tiles, panel, std::min(panel + kTaskPanels, shape.panels()));
    }
  });
}

void pack(Pool& pool, const Bf16* stack, int64_t count, Weights packed) {
  constexpr int64_t kStretch = 64;  // Of depth, so that the scattered writes stay in L1.
  const int64_t depth = packed.depth;
  ask_for_huge_pages(packed.data, count * packed.size() * sizeof(Bf16));
  pool.for_each(count * packed.panels(), count * packed.size(), [&](int64_t task) {
    const int64_t matrix = task / packed.panels(), panel = task % packed.panels();
    const Bf16* rows = stack + matrix * packed.columns * (packed.gated ? 2 : 1) * depth;
    Bf16* out = const_cast<Bf16*>(packed.data) + task * depth * kPanel;
    for (int64_t first = 0; first < depth; first += kStretch) {
      for (int slot = 0; slot < kPanel; ++slot) {
        const int lane = slot / 2, half = slot % 2;
        const int64_t column = panel * packed.panel_columns() + lane + (packed.gated ? 0 : half * kLanes);
        const int64_t row = column + (packed.gated ? half * packed.columns : 0);
        for (int64_t k = first; k < std::min(first + kStretch, depth); ++k) {
          out[k * kPanel + slot] = column < packed.columns ? rows[row * depth + k] : Bf16{0};
        }
      }
    }
  });
}

void embed(Pool& pool, Weights table, const int32_t* ids, int64_t count, float scale, float* out) {
  pool.for_each(count, count * table.depth * kPanel, [&](int64_t i) {
    const int within = ids[i] % kPanel;
    const Bf16* column =
        table.data + ids[i] / kPanel * table.depth * kPanel + within % kLanes * 2 + within / kLanes;
    for (int64_t k = 0; k < table.depth; ++k) out[i * table.depth + k] = widen(column[k * kPanel]) * scale;
  });
}

}  // namespace headway
