// The checks of `gated_delta`'s arguments, which are the same for every extension module.
#pragma once

#include <nanobind/stl/array.h>

#include <vector>

#include "arguments.h"
#include "delta.h"

namespace headway {
inline namespace HEADWAY_MODULE {

// A headway.ops.delta.StateSlots, checked once for all layers.
struct CheckedSlots {
  Fields fields;  // It keeps the arrays alive.
  StateSlots slots;
  int rows;
  int slots_needed = 0;

  explicit CheckedSlots(const Fields& from) : fields(from), rows(from["targets"].size(0)) {
    const int count = fields["sources"].size(0);
    slots = {count, fields.offsets("row_starts", count, rows),
             fields.within("sources", count, -1, kMaxExtent),
             fields.within("targets", rows, -1, kMaxExtent)};
    std::vector<int32_t> written;
    std::copy_if(slots.targets, slots.targets + rows, std::back_inserter(written),
                 [](int32_t slot) { return slot >= 0; });
    std::sort(written.begin(), written.end());
    require(std::adjacent_find(written.begin(), written.end()) == written.end(),
            "a slot is the target of two rows");
    if (!written.empty()) slots_needed = written.back() + 1;
    for (int s = 0; s < count; ++s) {
      require(!std::binary_search(written.begin(), written.end(), slots.sources[s]),
              "a slot is both a source and a target");
      slots_needed = std::max(slots_needed, slots.sources[s] + 1);
    }
  }
};

using DeltaShapeArgument = std::array<int, 5>;  // A headway.ops.delta.DeltaShape.

inline DeltaShape read_delta_shape(const DeltaShapeArgument& numbers) {
  for (int number : numbers) {
    require(0 < number && number <= kMaxDeltaExtent,
            "a delta layer's heads, their sizes and its taps must be between 1 and 4,096");
  }
  const auto [key_heads, value_heads, key_size, value_size, taps] = numbers;
  require(value_heads % key_heads == 0, "value heads must be a multiple of key heads");
  return {key_heads, value_heads, key_size, value_size, taps};
}

using DeltaWeights = std::array<Buffer, 4>;  // A headway.ops.delta.DeltaWeights.

// `floats(tensor, name, shape)` gives a tensor's elements on the module's device.
template <class Floats>
Delta read_delta(In qkvz, In ba, const DeltaShapeArgument& numbers, const DeltaWeights& weights,
                 const CheckedSlots& batch, In states, float epsilon, In out, Floats floats) {
  const DeltaShape shape = read_delta_shape(numbers);
  const auto& [convolution, a_log, dt_bias, norm] = weights;
  require(batch.slots_needed <= states.size(0), "a slot lies beyond the states");
  return {shape,
          batch.slots,
          floats(qkvz, "qkvz", Shape{batch.rows, shape.input_width}),
          floats(ba, "ba", Shape{batch.rows, 2 * shape.value_heads}),
          floats(convolution, "convolution", Shape{shape.taps, shape.channels}),
          floats(a_log, "a_log", Shape{shape.value_heads}),
          floats(dt_bias, "dt_bias", Shape{shape.value_heads}),
          floats(norm, "norm", Shape{shape.value_size}),
          epsilon,
          floats(states, "states", Shape{kAny, shape.state_size}),
          floats(out, "out", Shape{batch.rows, shape.value_width})};
}

}  // namespace HEADWAY_MODULE
}  // namespace headway
