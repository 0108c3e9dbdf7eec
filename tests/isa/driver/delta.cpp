#include "delta.h"

#include <limits>

#include "driver.h"
#include "moe.h"

namespace headway {
namespace {

// A sequence from zeros with more than one run of rows, one row that is not saved, and two rows
// that share its source.
void run_delta_shape(Pool& pool, const DeltaShape& shape, float gate_scale) {
  constexpr int kRows = 40, kSlots = 5;
  const Ints row_starts{0, 37, 38, kRows}, sources{-1, 4, 4};
  Ints targets(kRows, -1);
  targets[0] = 2;
  targets[31] = 0;
  targets[36] = 3;
  targets[39] = 1;
  const Floats qkvz = draw_floats(kRows * shape.input_width, 4);
  const Floats ba = draw_floats(kRows * 2 * shape.value_heads, gate_scale);
  const Floats convolution = draw_floats(shape.taps * shape.channels);
  const Floats a_log = draw_floats(shape.value_heads, 3), dt_bias = draw_floats(shape.value_heads);
  const Floats norm = draw_floats(shape.value_size);
  Floats states = draw_floats(kSlots * shape.state_size), out(kRows * shape.value_width);
  std::fill_n(states.begin(), 4 * shape.state_size, std::numeric_limits<float>::quiet_NaN());
  gated_delta(pool, {shape,
                     {3, row_starts.data(), sources.data(), targets.data()},
                     qkvz.data(),
                     ba.data(),
                     convolution.data(),
                     a_log.data(),
                     dt_bias.data(),
                     norm.data(),
                     1e-6f,
                     states.data(),
                     out.data()});
  const std::string label =
      name("gated_delta", {{"key_size", shape.key_size}, {"value_size", shape.value_size}});
  print(label, out);
  print(label + " states", states);
}

}  // namespace

void run_delta(Pool& pool) {
  run_delta_shape(pool, {1, 1, 1, 1, 1}, 4);
  run_delta_shape(pool, {2, 4, 21, 45, 4}, 4);
  run_delta_shape(pool, {1, 3, 32, 64, 2}, 200);
  for (int width : {1, 37, 64}) {
    const Floats scores = draw_floats(3 * width, 100);
    Floats x = draw_floats(3 * width);
    gate_elements(pool, scores.data(), 3, width, x.data());
    print(name("gate_elements", {{"width", width}}), x);
  }
}

}  // namespace headway
