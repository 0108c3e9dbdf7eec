// The Python module. It checks every shape and index, so that a kernel never leaves its tensors.
#include <nanobind/stl/function.h>

#include <vector>

#include "../common/module.h"
#include "attention.h"
#include "copies.h"
#include "delta.h"
#include "latent.h"
#include "moe.h"
#include "norm.h"
#include "sample.h"

namespace nb = nanobind;

namespace headway {
inline namespace HEADWAY_MODULE {

constexpr int kMaxRows = 1 << 20, kMaxSlots = 1 << 22, kMaxHeads = 1024;
// Block tables grow with sequences and not with the batch, so their buffer starts out ample.
constexpr int kTableRoom = 1 << 20;
constexpr bool kEmulated = HEADWAY_DLPACK_DEVICE == nb::device::cpu::value;

// A stream of -1 asks for no synchronisation: the kernels use the tensor's own stream.
nb::object export_tensor(nb::handle tensor) {
  return tensor.attr("__dlpack__")(nb::arg("stream") = kEmulated ? nb::none() : nb::cast(-1));
}

// A batch's sequences, checked and copied to the GPU once for all layers.
struct Layout {
  CheckedSequences checked;
  Batch batch;
  uint64_t serial;
};

struct StateLayout {
  CheckedSlots checked;
  StateSlots slots;  // On the GPU.
  uint64_t serial;
};

// For one thread at a time, except `pack`. Calls only queue work on the stream, except `sample`.
class Kernels {
 public:
  Kernels(int gpu, Context::Allocate allocate) : context_(gpu, std::move(allocate)) {}

  static std::array<int, 4> packed_shape(int count, int columns, int depth, bool gated,
                                         const std::string& format) {
    return shape_of(count, {nullptr, columns, depth, gated, format_named(format)});
  }

  static std::array<int, 5> cache_shape(int blocks, int block_size, int kv_heads, int head_size) {
    return {blocks, 2, kv_heads, block_size, head_size};
  }

  Copies copies() { return Copies(context_); }

  void use_stream(uintptr_t handle) { context_.stream = reinterpret_cast<cudaStream_t>(handle); }

  // `bias` is on the host.
  void pack(In rows, const Buffer* scales, const Buffer* bias, int first, const Packed& out) {
    check_pack(rows, scales, bias, first, out);
    const int64_t count = rows.size(0), height = out.rows(), blocks = out.depth / kMxfp4Block;
    const cudaStream_t on = stream();
    Weights to = weights_of(out);
    to.data = to.strip<char>(first, 0);
    if (bias) {
      context_.upload(to.bias + first * height, bias->on_host<float>("bias", {count, height}),
                      bias->bytes());
    }
    if (out.format == Format::kFp8) {
      const Fp8Rows from{
          as<uint8_t>(rows, "rows", {count, height, out.depth}),
          as<float>(*scales, "scales", {count, height, ceil_div(out.depth, kFp8Block)})};
      headway::pack(on, from, count, to);
    } else if (out.format == Format::kMxfp4) {
      const Mxfp4Rows from{as_bytes(rows, "rows", {count, height, blocks, kMxfp4Block / 2}),
                           as<uint8_t>(*scales, "scales", {count, height, blocks})};
      headway::pack(on, from, count, to);
    } else {
      headway::pack(on, as<Bf16>(rows, "rows", {count, height, out.depth}), count, to);
    }
  }

  void embed(const Packed& table, int vocabulary, In ids, float scale, In out) {
    const int rows = rows_of(out), width = out.size(1);
    if (rows == 0) return;
    check_table(table);
    const cudaStream_t on = stream();
    headway::embed(on, weights_of(table.shaped(1, vocabulary, width, false)),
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
    check_norm_qk(qkv, query_width, key_width, group);
    float* x = as<float>(qkv, "qkv", {rows, stride});
    const float* gains = as<float>(weight, "weight", {query_width + key_width});
    const auto norm = [&](int first, int runs, int width) {
      headway::rms_norm(stream(),
                        {x + first, gains + first, x + first, rows, stride, runs, width, epsilon});
    };
    if (group > 0) return norm(0, (query_width + key_width) / group, group);
    norm(0, 1, query_width);
    if (key_width > 0) norm(query_width, 1, key_width);
  }

  void linear(In x, const Packed& weight, In out, float scale, bool accumulate) {
    dense_product(x, weight, /*gated=*/false, scale, accumulate, out);
  }

  void swiglu(In x, const Packed& gate_up, In out) {
    dense_product(x, gate_up, /*gated=*/true, /*scale=*/1, /*accumulate=*/false, out);
  }

  void gate(In x, In scores) {
    const int rows = rows_of(x), width = x.size(1);
    if (rows == 0) return;
    const bool by_column = scores.size(1) != 1;
    headway::gate(stream(), as<float>(scores, "scores", {rows, by_column ? width : 1}), by_column,
                  rows, width, as<float>(x, "x", {rows, width}));
  }

  // Valid until the next layout with the same window, which takes its place on the GPU.
  Layout layout(const Fields& fields) {
    const int rows = rows_of(fields["positions"]);
    const CheckedSequences checked(fields);
    const Sequences& host = checked.sequences;
    std::vector<Place> places;
    std::vector<Sequence> sequences;
    for (int s = 0; s < host.count; ++s) {
      const int first = host.row_starts[s], end = host.row_starts[s + 1];
      const int first_block = host.block_starts[s];
      if (first < end)
        sequences.push_back({first, end - first, host.positions[first], first_block});
      for (int row = first; row < end; ++row) {
        const int position = host.positions[row];
        places.push_back({position, host.block_ids[first_block + position / checked.block_size]});
      }
    }
    context_.select();
    const int blocks = host.block_starts[host.count], window = host.window;
    const Batch batch{
        rows,
        int(sequences.size()),
        context_.stage({"places", window}, places.data(), rows),
        context_.stage({"sequences", window}, sequences.data(), sequences.size(), rows),
        context_.stage({"block_ids", window}, host.block_ids, blocks, kTableRoom),
        window > 0 ? window : kMaxExtent};
    return {checked, batch, ++layouts_[window]};
  }

  void attention(In qkv, In rotation, const Layout& layout, In cache, float scale, In out,
                 const Buffer* sinks, int stages) {
    const int rows = layout.batch.rows, block_size = layout.checked.block_size;
    if (rows == 0) return;
    check_current(layout);
    const Heads shape = check_attention(qkv, rotation, layout.checked, cache, scale, out);
    const int size = shape.size, heads = shape.queries, kv_heads = shape.keys;
    require(size <= kMaxHeadSize, "a head's size must be at most 256");
    require(heads <= kMaxHeads, "there must be at most 1,024 query heads");
    const KvCache kv{as<Bf16>(cache, "cache", {kAny, 2, kv_heads, block_size, size}), kv_heads,
                     block_size, size};
    const Attention attention{layout.batch,
                              kv,
                              heads,
                              scale,
                              sinks ? as<float>(*sinks, "sinks", {heads}) : nullptr,
                              as<float>(qkv, "qkv", {rows, shape.qkv_width()}),
                              as<float>(out, "out", {rows, heads * size})};
    const cudaStream_t on = stream();
    const float* angles = as<float>(rotation, "rotation", {kAny, shape.rotary_size});
    if (stages & kCache) rotate_and_cache(on, attention, angles, shape.rotary_size);
    if (!(stages & kAttend)) return;
    attend(on, attention, context_.scratch<float>("partials", partial_floats(attention)));
  }

  void latent_attention(In queries, In latents, In rotation, const Layout& layout, In cache,
                        const Packed& key_up, const Packed& value_up, float scale, In out,
                        int stages) {
    const int rows = layout.batch.rows, block_size = layout.checked.block_size;
    if (rows == 0) return;
    check_current(layout);
    check_latent_attention(rotation, layout.checked, cache, key_up, value_up, scale);
    const int heads = key_up.count, rank = key_up.columns, rotary_size = rotation.size(1);
    const int width = rank + rotary_size, plain_size = key_up.depth, value_size = value_up.columns;
    require(rank <= kMaxLatentRank && width <= kMaxLatentWidth,
            "a latent's rank must be at most 512, and with its rotary part at most 576");
    require(heads <= kMaxSlots / bucket(rows), "a batch has too many queries");
    const cudaStream_t on = stream();
    const int64_t row_heads = bucket(rows) * heads;
    const KvCache kv{as<Bf16>(cache, "cache", {kAny, block_size, width}), 1, block_size, width,
                     rank};
    const Latent latent{
        {layout.batch, kv, heads, scale, nullptr,
         context_.scratch<float>("latent queries", row_heads * width),
         context_.scratch<float>("weighted latents", row_heads * rank)},
        weights_of(key_up.shaped(heads, rank, plain_size, false)),
        weights_of(value_up.shaped(heads, value_size, rank, false)),
        as<float>(queries, "queries", {rows, int64_t{heads} * (plain_size + rotary_size)}),
        as<float>(latents, "latents", {rows, width}),
        as<float>(rotation, "rotation", {kAny, rotary_size}),
        as<float>(out, "out", {rows, int64_t{heads} * value_size})};
    const int tile_rows = tile_rows_for(bucket(rows));
    const int tiles = heads * ceil_div(bucket(rows), tile_rows);
    attend_latent(on, latent,
                  {tile_rows, tiles, context_.scratch<Tile>("tiles", tiles),
                   context_.scratch<int32_t>("slots", row_heads),
                   operand("x", row_heads, std::max(rank, plain_size)),
                   context_.scratch<float>("partials", partial_floats(latent.attention))},
                  stages & kAttend);
  }

  // Valid until the next one.
  StateLayout state_layout(const Fields& fields) {
    const int rows = rows_of(fields["targets"]);
    const CheckedSlots checked(fields);
    const StateSlots& host = checked.slots;
    context_.select();
    const StateSlots slots{host.count,
                           context_.stage("state rows", host.row_starts, host.count + 1, rows + 1),
                           context_.stage("state sources", host.sources, host.count, rows),
                           context_.stage("state targets", host.targets, rows)};
    return {checked, slots, ++state_layouts_};
  }

  void gated_delta(In qkvz, In ba, const DeltaShapeArgument& shape, const DeltaWeights& weights,
                   const StateLayout& layout, In states, float epsilon, In out) {
    const int rows = layout.checked.rows;
    if (rows == 0) return;
    require(layout.serial == state_layouts_, "a newer layout has replaced this one");
    const auto floats = [this](In tensor, const char* name, Shape sizes) {
      return as<float>(tensor, name, sizes);
    };
    Delta delta =
        read_delta(qkvz, ba, shape, weights, layout.checked, states, epsilon, out, floats);
    require(delta.shape.key_size <= kMaxDeltaKeySize,
            "a delta layer's keys must have at most 128 elements");
    delta.slots = layout.slots;
    const cudaStream_t on = stream();
    headway::gated_delta(
        on, delta, rows,
        context_.scratch<float>("prepared", bucket(rows) * prepared_width(delta.shape)));
  }

  void route(In scores, In ids, In shares, bool normalise, const Buffer* bias, bool sigmoid,
             int groups, int top_groups, float scale) {
    const int rows = rows_of(scores), experts = scores.size(1), top_k = ids.size(1);
    if (rows == 0) return;
    const RoutingRule rule{normalise, sigmoid, groups, top_groups, scale};
    check_route(scores, rule, ids);
    headway::route(stream(), {as<float>(scores, "scores", {rows, experts}),
                              bias ? as<float>(*bias, "bias", {experts}) : nullptr, rows, experts,
                              top_k, rule, as<int32_t>(ids, "ids", {rows, top_k}),
                              as<float>(shares, "shares", {rows, top_k})});
  }

  void locate(In ids, In places, int way, bool by_row, In by_expert, In by_rank) {
    const int rows = rows_of(ids), top_k = ids.size(1);
    if (rows == 0) return;
    const int ways = places.size(0), experts = places.size(1), ranks = by_rank.size(0);
    check_locate(places, way);
    require(top_k > 0 && top_k <= kMaxSlots / bucket(rows), "a batch has too many expert slots");
    headway::locate(
        stream(),
        {as<int32_t>(places, "places", {ways, experts}), ways, experts, ranks, way, by_row,
         as<int64_t>(by_expert, "by_expert", {experts}), as<int64_t>(by_rank, "by_rank", {ranks})},
        rows, top_k, as<int32_t>(ids, "ids", {rows, top_k}));
  }

  void experts(In x, In ids, const Packed& gate_up, const Packed& down, int first, In out,
               const ClampArgument& clamp) {
    const int rows = rows_of(x), width = x.size(1), top_k = ids.size(1);
    if (rows == 0) return;
    const int count = down.count, inner = down.depth;
    require(count <= kMaxOwnExperts, "a rank may hold at most 4,096 experts of a layer");
    require(top_k > 0 && top_k <= kMaxSlots / bucket(rows), "a batch has too many expert slots");
    const Experts own{weights_of(gate_up.shaped(count, inner, width, true)),
                      weights_of(down.shaped(count, width, inner, false)), first, count,
                      read_clamp(clamp)};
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

  void sample(In logits, const Fields& draw_fields, const Fields& drawn_fields) {
    const int rows = rows_of(logits), vocabulary = logits.size(1);
    if (rows == 0) return;
    require(vocabulary <= kMaxVocabulary, "the vocabulary must have at most 4,194,304 tokens");
    const Drawn drawn = read_drawn(drawn_fields, rows, vocabulary);
    const int top = drawn.top_width;
    const Draws host = read_draws(draw_fields, rows, vocabulary, top);
    const std::vector<Draw> draws = by_row(host, rows);
    const std::vector<Penalty> penalties = penalties_of(host, rows);
    const int mask_count = draw_fields["masks"].size(0) * mask_words(vocabulary);

    const cudaStream_t on = stream();
    std::vector<Scored> results(size_t(rows) * (1 + top));
    const Sampling sampling{
        as<float>(logits, "logits", {rows, vocabulary}),
        rows,
        vocabulary,
        top,
        context_.stage("draws", draws.data(), rows),
        context_.stage("penalties", penalties.data(), penalties.size()),
        context_.stage("masks", host.masks, mask_count),
        context_.scratch<float>("penalised", int64_t(bucket(rows)) * vocabulary),
        context_.scratch<Scored>("results", bucket(rows) * bucket(1 + top))};
    headway::sample(on, sampling);
    context_.download(results.data(), sampling.results, results.size() * sizeof(Scored));
    for (int row = 0; row < rows; ++row) {
      const Scored* own = &results[row * (1 + top)];
      drawn.ids[row] = own->id;
      drawn.logprobs[row] = own->logprob;
      for (int i = 0; own->id >= 0 && i < draws[row].alternatives; ++i) {
        drawn.top_ids[row * top + i] = own[1 + i].id;
        drawn.top_logprobs[row * top + i] = own[1 + i].logprob;
      }
    }
  }

 private:
  static int rows_of(In tensor) {
    require(tensor.size(0) <= kMaxRows, "a batch has more than 1,048,576 rows");
    return tensor.size(0);
  }

  void check_current(const Layout& layout) {
    require(layout.serial == layouts_[layout.checked.sequences.window],
            "a newer layout has replaced this one");
  }

  static std::vector<Draw> by_row(const Draws& host, int rows) {
    std::vector<Draw> draws(rows);
    for (int row = 0; row < rows; ++row) {
      Draw& draw = draws[row];
      draw.noise = host.noise[row];
      draw.temperature = host.temperature[row];
      draw.top_p = host.top_p[row];
      draw.min_p = host.min_p[row];
      draw.top_k = host.top_k[row];
      draw.given = host.given[row];
      draw.alternatives = host.alternatives[row];
      draw.first_penalty = host.penalty_starts[row];
      draw.end_penalty = host.penalty_starts[row + 1];
      draw.mask_row = host.mask_rows[row];
    }
    return draws;
  }

  static std::vector<Penalty> penalties_of(const Draws& host, int rows) {
    std::vector<Penalty> penalties;
    for (int i = 0; i < host.penalty_starts[rows]; ++i) {
      penalties.push_back({host.penalty_ids[i], host.penalty_factors[i], host.penalty_shifts[i]});
    }
    return penalties;
  }

  // With `gated` weights, the product is silu(gate) * up.
  void dense_product(In x, const Packed& weights, bool gated, float scale, bool accumulate,
                     In out) {
    const int rows = rows_of(x), depth = x.size(1), columns = out.size(1);
    if (rows == 0) return;
    const cudaStream_t on = stream();
    const int tile_rows = tile_rows_for(bucket(rows));
    Bf16* narrowed = operand("x", bucket(rows), depth);
    Product product{weights_of(weights.shaped(1, columns, depth, gated)), narrowed, tile_rows,
                    ceil_div(bucket(rows), tile_rows), rows};
    product.out = as<float>(out, "out", {rows, columns});
    product.scale = scale;
    product.accumulate = accumulate;
    narrow_rows(on, as<float>(x, "x", {rows, depth}), rows, depth, narrowed);
    multiply(on, product);
  }

  cudaStream_t stream() const {
    context_.select();
    return context_.stream;
  }

  template <class T>
  T* as(In tensor, const char* name, Shape shape) const {
    return tensor.on_device<T>(name, context_.gpu, shape);
  }

  // Bytes that the kernels read in wider words.
  uint8_t* as_bytes(In tensor, const char* name, Shape shape) const {
    uint8_t* bytes = as<uint8_t>(tensor, name, shape);
    require(uintptr_t(bytes) % 16 == 0, "quantised weights are not aligned to 16 bytes");
    return bytes;
  }

  // The last axis counts bfloat16 weights, or the bytes of another format.
  static std::array<int, 4> shape_of(int count, const Weights& weights) {
    require(weights.format != Format::kInt8 && weights.format != Format::kInt4,
            "the CUDA kernels take no int8 or int4 weights");
    check_matrices(count, weights.columns, weights.depth, weights.format);
    const int bytes = kPanelStrips * step_bytes(weights.format);
    return {count, weights.panels(), weights.steps(),
            weights.format == Format::kBfloat16 ? bytes / int(sizeof(Bf16)) : bytes};
  }

  Weights weights_of(const Packed& packed) const {
    Weights weights{nullptr, packed.columns, packed.depth, packed.gated, packed.format};
    const auto [count, panels, steps, elements] = shape_of(packed.count, weights);
    const Shape shape = {count, panels, steps, elements};
    weights.data = packed.format == Format::kBfloat16
                       ? reinterpret_cast<char*>(as<Bf16>(packed.data, "weights", shape))
                       : reinterpret_cast<char*>(as_bytes(packed.data, "weights", shape));
    if (packed.bias) weights.bias = as<float>(*packed.bias, "bias", {count, packed.rows()});
    return weights;
  }

  // Scratch for the `x` of a product.
  Bf16* operand(const char* name, int64_t rows, int depth) {
    const int64_t count = rows * round_up(depth, kStep);
    require(count <= kMaxOperand, "a batch's activations take more than 16 GiB");
    return context_.scratch<Bf16>(name, count);
  }

  Context context_;
  std::map<int, uint64_t> layouts_;  // How many there have been, for each window.
  uint64_t state_layouts_ = 0;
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
  define_operations<Kernels, Layout, StateLayout>(m)
      .def(nb::init<int, Context::Allocate>(), nb::arg("gpu"), nb::arg("allocate"))
      .def("copies", &Kernels::copies, nb::keep_alive<0, 1>())
      .def("use_stream", &Kernels::use_stream, nb::arg("handle"));
  m.attr("EMULATED") = kEmulated;
  m.attr("MAX_HEAD_SIZE") = kMaxHeadSize;
  m.attr("MAX_LATENT_RANK") = kMaxLatentRank;
  m.attr("MAX_LATENT_WIDTH") = kMaxLatentWidth;
  m.attr("MAX_DELTA_KEY_SIZE") = kMaxDeltaKeySize;
  m.attr("MAX_HEADS") = kMaxHeads;
  m.attr("MAX_EXPERTS") = kMaxOwnExperts;
  m.attr("MAX_VOCABULARY") = kMaxVocabulary;
  m.attr("RUNTIME_VERSION") = CUDART_VERSION;
  m.def("describe", &describe, nb::arg("gpu"));
  nb::class_<Card>(m, "Card")
      .def_ro("name", &Card::name)
      .def_ro("capability", &Card::capability)
      .def_ro("free_bytes", &Card::free_bytes)
      .def_ro("total_bytes", &Card::total_bytes);
  const nb::arg tensor("tensor"), cache("cache"), rows("rows"), blocks("blocks"), host("host");
  nb::class_<Copies>(m, "Copies")
      .def("wait", &Copies::wait, kNoGil)
      .def("read", &Copies::read, tensor, host, kNoGil)
      .def("write", &Copies::write, tensor, host, kNoGil)
      .def("read_rows", &Copies::read_rows, tensor, rows, host, kNoGil)
      .def("write_rows", &Copies::write_rows, tensor, rows, host, kNoGil)
      .def("copy_rows", &Copies::copy_rows, nb::arg("source"), nb::arg("first"), nb::arg("target"),
           nb::arg("at"), nb::arg("count"), kNoGil)
      .def("read_blocks", &Copies::read_blocks, cache, blocks, host, kNoGil)
      .def("write_blocks", &Copies::write_blocks, cache, blocks, host, kNoGil);
}

}  // namespace HEADWAY_MODULE
}  // namespace headway

DEFINE_MODULE(HEADWAY_MODULE) { headway::define(m); }
