// The Python module. It checks every shape and index, so that a kernel never leaves its tensors.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "attention.h"
#include "copies.h"
#include "moe.h"
#include "norm.h"
#include "sample.h"

namespace nb = nanobind;

namespace headway {
inline namespace HEADWAY_MODULE {

constexpr int kMaxRows = 1 << 20, kMaxSlots = 1 << 22, kMaxHeads = 1024;
// Block tables grow with sequences and not with the batch, so their buffer starts out ample.
constexpr int kTableRoom = 1 << 20;

// The shape of the tensor that `pack` fills.
std::array<int, 4> packed_shape(int count, int columns, int depth, bool gated) {
  require(count > 0 && columns > 0 && depth > 0, "a weight matrix is empty");
  const Weights weights{nullptr, columns, depth, gated};
  return {count, weights.panels(), weights.steps(), kPanelStep};
}

// A batch's sequences, checked and copied to the GPU once for all layers.
struct Layout {
  Batch batch;
  int block_size;
  uint64_t serial;
  int blocks_needed = 0, positions_needed = 0;
};

// For one thread at a time. Calls only queue work on the stream, except `sample`.
class Kernels {
 public:
  Kernels(int gpu, Context::Allocate allocate) : context_(gpu, std::move(allocate)) {}

  Copies copies() { return Copies(context_); }

  void use_stream(uintptr_t handle) { context_.stream = reinterpret_cast<cudaStream_t>(handle); }

  void pack(In rows, bool gated, In out) {
    const int count = rows.size(0), parts = gated ? 2 : 1;
    const int columns = rows.size(1) / parts, depth = rows.size(2);
    headway::pack(stream(), as<Bf16>(rows, "rows", {count, columns * parts, depth}), count,
                  weights_of(out, count, columns, depth, gated));
  }

  void embed(In table, int vocabulary, In ids, float scale, In out) {
    const int rows = rows_of(out), width = out.size(1);
    if (rows == 0) return;
    const cudaStream_t on = stream();
    headway::embed(on, weights_of(table, 1, vocabulary, width, false),
                   context_.stage("tokens", ids.within("ids", rows, 0, vocabulary), rows), rows,
                   scale, as<float>(out, "out", {rows, width}));
  }

  void rms_norm(In x, In weight, float epsilon, In out) {
    const int rows = rows_of(x), width = x.size(1);
    if (rows == 0) return;
    require(width > 0, "rows are empty");
    headway::rms_norm(stream(),
                      {as<float>(x, "x", {rows, width}), as<float>(weight, "weight", {width}),
                       as<float>(out, "out", {rows, width}), rows, width, 1, width, epsilon});
  }

  void norm_qk(In qkv, In weight, int query_width, int key_width, int group, float epsilon) {
    const int rows = rows_of(qkv), stride = qkv.size(1);
    if (rows == 0) return;
    require(query_width > 0 && key_width > 0 && query_width <= stride - key_width,
            "the queries and keys do not fit in qkv");
    require(group == 0 || (group > 0 && query_width % group == 0 && key_width % group == 0),
            "the group must divide the queries and the keys");
    float* x = as<float>(qkv, "qkv", {rows, stride});
    const float* gains = as<float>(weight, "weight", {query_width + key_width});
    const auto norm = [&](int first, int runs, int width) {
      headway::rms_norm(stream(),
                        {x + first, gains + first, x + first, rows, stride, runs, width, epsilon});
    };
    if (group > 0) return norm(0, (query_width + key_width) / group, group);
    norm(0, 1, query_width);
    norm(query_width, 1, key_width);
  }

  // With `gated` weights, the product is silu(gate) * up.
  void linear(In x, In weights, bool gated, float scale, bool accumulate, In out) {
    const int rows = rows_of(x), depth = x.size(1), columns = out.size(1);
    if (rows == 0) return;
    const cudaStream_t on = stream();
    const int tile_rows = tile_rows_for(bucket(rows));
    Bf16* narrowed = operand("x", bucket(rows), depth);
    Product product{weights_of(weights, 1, columns, depth, gated), narrowed, tile_rows,
                    ceil_div(bucket(rows), tile_rows), rows};
    product.out = as<float>(out, "out", {rows, columns});
    product.scale = scale;
    product.accumulate = accumulate;
    narrow_rows(on, as<float>(x, "x", {rows, depth}), rows, depth, narrowed);
    multiply(on, product);
  }

  // Valid until the next layout, which takes its place on the GPU.
  Layout layout(In row_starts, In positions, In block_starts, In block_ids, int block_size) {
    const int rows = rows_of(positions), count = row_starts.size(0) - 1, blocks = block_ids.size(0);
    const int32_t* first_rows = row_starts.offsets("row_starts", count, rows);
    const int32_t* at = positions.within("positions", rows, 0, kMaxExtent);
    const int32_t* first_blocks = block_starts.offsets("block_starts", count, blocks);
    const int32_t* ids = block_ids.within("block_ids", blocks, 0, kMaxExtent);
    require(block_size > 0, "the block size must be positive");

    Layout layout{{}, block_size, ++layouts_};
    for (int i = 0; i < blocks; ++i)
      layout.blocks_needed = std::max(layout.blocks_needed, ids[i] + 1);
    std::vector<Place> places;
    std::vector<Sequence> sequences;
    for (int s = 0; s < count; ++s) {
      const int first = first_rows[s], end = first_rows[s + 1];
      if (first < end) sequences.push_back({first, end - first, at[first], first_blocks[s]});
      for (int row = first; row < end; ++row) {
        const int block = first_blocks[s] + at[row] / block_size;
        require(block < first_blocks[s + 1], "a position lies beyond its sequence's blocks");
        require(at[row] == at[first] + row - first, "a sequence's positions must be consecutive");
        places.push_back({at[row], ids[block]});
        layout.positions_needed = std::max(layout.positions_needed, at[row] + 1);
      }
    }
    context_.select();
    layout.batch = {rows, int(sequences.size()), context_.stage("places", places.data(), rows),
                    context_.stage("sequences", sequences.data(), sequences.size(), rows),
                    context_.stage("block_ids", ids, blocks, kTableRoom)};
    return layout;
  }

  void attention(In qkv, In rotation, const Layout& layout, In cache, float scale, In out) {
    const int rows = layout.batch.rows, size = rotation.size(1), kv_heads = cache.size(2);
    if (rows == 0) return;
    require(layout.serial == layouts_, "a newer layout has replaced this one");
    require(size > 0 && size % 2 == 0 && size <= kMaxHeadSize,
            "heads must have an even size of at most 128");
    const int heads = out.size(1) / size;
    require(kv_heads > 0 && heads > 0 && heads <= kMaxHeads && heads % kv_heads == 0,
            "query heads must be a multiple of KV heads, and at most 1,024");
    require(scale > 0, "the attention scale must be positive");
    require(layout.positions_needed <= rotation.size(0), "a position lies beyond the rotary table");
    require(layout.blocks_needed <= cache.size(0), "a block lies beyond the cache");
    const KvCache kv{as<Bf16>(cache, "cache", {kAny, 2, kv_heads, layout.block_size, size}),
                     kv_heads, layout.block_size, size};
    const Attention attention{layout.batch,
                              kv,
                              heads,
                              scale,
                              as<float>(qkv, "qkv", {rows, (heads + 2 * kv_heads) * size}),
                              as<float>(out, "out", {rows, heads * size})};
    const cudaStream_t on = stream();
    rotate_and_cache(on, attention, as<float>(rotation, "rotation", {kAny, size}));
    attend(on, attention, context_.scratch<float>("partials", partial_floats(attention)));
  }

  void route(In scores, const Buffer* bias, bool normalise, In ids, In shares) {
    const int rows = rows_of(scores), experts = scores.size(1), top_k = ids.size(1);
    if (rows == 0) return;
    require(top_k > 0 && top_k <= experts, "top_k must be between 1 and the number of experts");
    headway::route(stream(), {as<float>(scores, "scores", {rows, experts}),
                              bias ? as<float>(*bias, "bias", {experts}) : nullptr, rows, experts,
                              top_k, normalise, as<int32_t>(ids, "ids", {rows, top_k}),
                              as<float>(shares, "shares", {rows, top_k})});
  }

  // Packed weights do not tell their inner width exactly, but its padding is zeros either way.
  void experts(In x, In ids, In gate_up, In down, int first, In out) {
    const int rows = rows_of(x), width = x.size(1), top_k = ids.size(1);
    if (rows == 0) return;
    const int count = down.size(0), inner = down.size(2) * kStep;
    require(count <= kMaxOwnExperts, "a rank may hold at most 4,096 experts of a layer");
    require(top_k > 0 && top_k <= kMaxSlots / bucket(rows), "a batch has too many expert slots");
    const Experts own{weights_of(gate_up, count, inner, width, true),
                      weights_of(down, count, width, inner, false), first, count};
    const cudaStream_t on = stream();
    const int slots = bucket(rows) * top_k;
    const TilePlan plan = plan_tiles(slots, count);
    const ExpertScratch scratch{plan,
                                context_.scratch<Tile>("tiles", plan.count),
                                context_.scratch<int32_t>("slots", slots),
                                context_.scratch<int32_t>("sources", slots),
                                operand("x", bucket(rows), width),
                                operand("inner", slots, inner)};
    run_experts(on, own, as<float>(x, "x", {rows, width}), as<int32_t>(ids, "ids", {rows, top_k}),
                rows, top_k, scratch, as<float>(out, "out", {rows, top_k, width}));
  }

  void combine(In outputs, In shares, float scale, In hidden) {
    const int rows = rows_of(hidden), width = hidden.size(1), top_k = shares.size(1);
    if (rows == 0) return;
    headway::combine(stream(), as<float>(outputs, "outputs", {rows, top_k, width}),
                     as<float>(shares, "shares", {rows, top_k}), scale, rows, top_k, width,
                     as<float>(hidden, "hidden", {rows, width}));
  }

  // `in` and `out` hold the fields of Draws and Drawn in headway/ops/draws.py, in that order.
  void sample(In logits, const std::vector<Buffer>& in, const std::vector<Buffer>& out) {
    require(in.size() == 13 && out.size() == 4, "sample takes 13 inputs and 4 outputs");
    const int rows = rows_of(logits), vocabulary = logits.size(1), top = out[2].size(1);
    if (rows == 0) return;
    require(vocabulary > 0 && vocabulary <= kMaxVocabulary,
            "the vocabulary must have 1 to 4,194,304 tokens");
    require(top <= vocabulary, "more alternatives than tokens");
    const std::vector<Draw> draws = draws_of(in, rows, vocabulary, top);
    const std::vector<Edit> edits = edits_of(in, vocabulary);
    const int masks = in[12].size(0), words = masks ? ceil_div(vocabulary, 32) : 0;
    const int32_t* allowed = in[12].on_host<int32_t>("masks", {masks, masks ? words : kAny});
    auto* ids = out[0].on_host<int32_t>("ids", {rows});
    auto* logprobs = out[1].on_host<float>("logprobs", {rows});
    auto* top_ids = out[2].on_host<int32_t>("top_ids", {rows, top});
    auto* top_logprobs = out[3].on_host<float>("top_logprobs", {rows, top});

    const cudaStream_t on = stream();
    std::vector<Scored> results(size_t(rows) * (1 + top));
    const Sampling sampling{as<float>(logits, "logits", {rows, vocabulary}),
                            rows,
                            vocabulary,
                            top,
                            context_.stage("draws", draws.data(), rows),
                            context_.stage("edits", edits.data(), edits.size()),
                            context_.stage("masks", allowed, masks * words),
                            context_.scratch<float>("edited", int64_t(bucket(rows)) * vocabulary),
                            context_.scratch<Scored>("results", bucket(rows) * bucket(1 + top))};
    headway::sample(on, sampling);
    context_.download(results.data(), sampling.results, results.size() * sizeof(Scored));
    for (int row = 0; row < rows; ++row) {
      const Scored* own = &results[row * (1 + top)];
      ids[row] = own->id;
      logprobs[row] = own->logprob;
      for (int i = 0; own->id >= 0 && i < draws[row].alternatives; ++i) {
        top_ids[row * top + i] = own[1 + i].id;
        top_logprobs[row * top + i] = own[1 + i].logprob;
      }
    }
  }

 private:
  static int rows_of(In tensor) {
    require(tensor.size(0) <= kMaxRows, "a batch has more than 1,048,576 rows");
    return tensor.size(0);
  }

  static std::vector<Draw> draws_of(const std::vector<Buffer>& in, int rows, int vocabulary,
                                    int top) {
    const auto* temperature = in[0].on_host<float>("temperature", {rows});
    const auto* top_p = in[1].on_host<float>("top_p", {rows});
    const auto* min_p = in[2].on_host<float>("min_p", {rows});
    const auto* noise = in[3].on_host<double>("noise", {rows});
    const auto* top_k = in[4].on_host<int32_t>("top_k", {rows});
    const auto* given = in[5].within("given", rows, -1, vocabulary);
    const auto* alternatives = in[6].within("alternatives", rows, -1, top + 1);
    const auto* starts = in[7].offsets("edit_starts", rows, in[8].size(0));
    const auto* mask_rows = in[11].within("mask_rows", rows, -1, in[12].size(0));
    std::vector<Draw> draws;
    for (int r = 0; r < rows; ++r) {
      draws.push_back({noise[r], temperature[r], top_p[r], min_p[r], top_k[r], given[r],
                       alternatives[r], starts[r], starts[r + 1], mask_rows[r]});
    }
    return draws;
  }

  static std::vector<Edit> edits_of(const std::vector<Buffer>& in, int vocabulary) {
    const int count = in[8].size(0);
    const auto* ids = in[8].within("edit_ids", count, 0, vocabulary);
    const auto* penalties = in[9].on_host<float>("edit_penalties", {count});
    const auto* shifts = in[10].on_host<float>("edit_shifts", {count});
    std::vector<Edit> edits;
    for (int i = 0; i < count; ++i) edits.push_back({ids[i], penalties[i], shifts[i]});
    return edits;
  }

  cudaStream_t stream() const {
    context_.select();
    return context_.stream;
  }

  template <class T>
  T* as(In tensor, const char* name, Shape shape) const {
    return tensor.on_device<T>(name, context_.gpu, shape);
  }

  Weights weights_of(In packed, int count, int columns, int depth, bool gated) const {
    const auto [matrices, panels, steps, elements] = packed_shape(count, columns, depth, gated);
    return {as<Bf16>(packed, "weights", {matrices, panels, steps, elements}), columns, depth,
            gated};
  }

  // Scratch for the `x` of a product.
  Bf16* operand(const char* name, int64_t rows, int depth) {
    const int64_t count = rows * round_up(depth, kStep);
    require(count <= kMaxOperand, "a batch's activations take more than 16 GiB");
    return context_.scratch<Bf16>(name, count);
  }

  Context context_;
  uint64_t layouts_ = 0;
};

struct Card {
  std::string name;
  int capability;  // 80 for sm_80.
  size_t free_bytes, total_bytes;
};

Card describe(int gpu) {
  cudaDeviceProp properties;
  check(cudaSetDevice(gpu), "choosing the GPU");
  check(cudaGetDeviceProperties(&properties, gpu), "describing the GPU");
  Card card{properties.name, properties.major * 10 + properties.minor, 0, 0};
  check(cudaMemGetInfo(&card.free_bytes, &card.total_bytes), "measuring the GPU's memory");
  return card;
}

void define(nb::module_& m) {
  nb::set_leak_warnings(false);  // Tensors keep their buffers until the process ends.
  m.attr("EMULATED") = HEADWAY_DLPACK_DEVICE == nb::device::cpu::value;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("RUNTIME_VERSION") = CUDART_VERSION;
  m.attr("SOURCE_DIGEST") = HEADWAY_SOURCE_DIGEST;
  m.def("describe", &describe);
  m.def("packed_shape", &packed_shape);
  nb::class_<Card>(m, "Card")
      .def_ro("name", &Card::name)
      .def_ro("capability", &Card::capability)
      .def_ro("free_bytes", &Card::free_bytes)
      .def_ro("total_bytes", &Card::total_bytes);
  nb::class_<Buffer>(m, "Buffer").def(nb::init<Buffer::Array>(), nb::arg().noconvert());
  nb::class_<Layout>(m, "Layout");
  const nb::call_guard<nb::gil_scoped_release> no_gil;
  nb::class_<Copies>(m, "Copies")
      .def("wait", &Copies::wait, no_gil)
      .def("read", &Copies::read, no_gil)
      .def("write", &Copies::write, no_gil)
      .def("read_rows", &Copies::read_rows, no_gil)
      .def("write_rows", &Copies::write_rows, no_gil)
      .def("read_blocks", &Copies::read_blocks, no_gil)
      .def("write_blocks", &Copies::write_blocks, no_gil);
  nb::class_<Kernels>(m, "Kernels")
      .def(nb::init<int, Context::Allocate>())
      .def("copies", &Kernels::copies, nb::keep_alive<0, 1>())
      .def("use_stream", &Kernels::use_stream)
      .def("pack", &Kernels::pack, no_gil)
      .def("embed", &Kernels::embed, no_gil)
      .def("rms_norm", &Kernels::rms_norm, no_gil)
      .def("norm_qk", &Kernels::norm_qk, no_gil)
      .def("linear", &Kernels::linear, no_gil)
      .def("layout", &Kernels::layout, no_gil)
      .def("attention", &Kernels::attention, no_gil)
      .def("route", &Kernels::route, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
           no_gil)
      .def("experts", &Kernels::experts, no_gil)
      .def("combine", &Kernels::combine, no_gil)
      .def("sample", &Kernels::sample, no_gil);
}

}  // namespace HEADWAY_MODULE
}  // namespace headway

#define DEFINE_MODULE(name) NB_MODULE(name, m)  // Expands `name` before nanobind pastes it.
DEFINE_MODULE(HEADWAY_MODULE) { headway::define(m); }
