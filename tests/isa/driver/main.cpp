#include <cstdio>

#include "dots.h"
#include "driver.h"

namespace headway {
namespace {

template <class T, class Word>
void print_words(const std::string& name, const std::vector<T>& values, Word word) {
  std::string line = name + '\t';
  for (const T& value : values) {
    const uint32_t bits = word(value);
    for (int shift = 28; shift >= 0; shift -= 4) line += "0123456789abcdef"[bits >> shift & 15];
  }
  std::puts(line.c_str());
}

// x86 and Arm give the NaN of an invalid operation opposite signs.
uint32_t bits_of(float x) { return x != x ? 0x7fc00000 : read_as<uint32_t>(&x); }

}  // namespace

uint32_t draw(uint32_t bound) {
  static uint64_t state = 1;
  state = state * 6364136223846793005u + 1442695040888963407u;
  return (state >> 32) * bound >> 32;
}

Ints draw_ints(int64_t count, uint32_t bound) {
  Ints values(count);
  for (int32_t& value : values) value = draw(bound);
  return values;
}

Floats draw_floats(int64_t count, float scale) {
  Floats values(count);
  for (float& value : values) {
    value = (int32_t(draw(1 << 25)) - (1 << 24)) * 0x1p-24f * scale;
    value /= 1 << draw(4);
  }
  return values;
}

void print(const std::string& name, const Floats& values) { print_words(name, values, bits_of); }

void print(const std::string& name, const Ints& values) {
  print_words(name, values, [](int32_t x) { return x; });
}

void print(const std::string& name, const std::vector<Bf16>& values) {
  print_words(name, values, [](Bf16 x) { return bits_of(widen(x)); });
}

void print(const std::string& name, const std::vector<F16>& values) {
  print_words(name, values, [](F16 x) { return bits_of(load(&x, 1)[0]); });
}

std::string name(const char* kernel,
                 std::initializer_list<std::pair<const char*, int64_t>> fields) {
  std::string text = kernel;
  for (const auto& [key, value] : fields) {
    text += std::string(" ") + key + "=" + std::to_string(value);
  }
  return text;
}

Stack::Stack(Pool& pool, int64_t count, int64_t columns, int64_t depth, bool gated, Format format,
             bool biased, bool rounds_inputs)
    : weights{nullptr, columns, depth, gated, format, nullptr, rounds_inputs} {
  const int64_t bytes = count * weights.panels() * weights.panel_bytes();
  float* memory = memory_.floats(bytes / 4);
  std::memset(memory, 0xff, bytes);  // NaN, so that padding which `pack` leaves unwritten shows.
  weights.data = reinterpret_cast<const char*>(memory);
  if (biased) {
    bias_ = draw_floats(count * weights.rows());
    weights.bias = bias_.data();
  }
  const int64_t size = count * weights.rows() * depth;
  if (format == Format::kMxfp4) {
    std::vector<uint8_t> codes(size / 2), scales(size / kMxfp4Block);
    for (uint8_t& pair : codes) pair = draw(256);
    for (uint8_t& scale : scales) scale = 120 + draw(6);
    pack(pool, Mxfp4Rows{codes.data(), scales.data()}, count, weights);
  } else if (format == Format::kFp8) {
    std::vector<uint8_t> codes(size);
    for (uint8_t& code : codes) code = draw(kFp8Nan);
    for (uint8_t& code : codes) code |= draw(2) << 7;
    const Floats scales = draw_floats(count * weights.rows() * ceil_div(depth, kFp8Block), 0.01f);
    pack(pool, Fp8Rows{codes.data(), scales.data()}, count, weights);
  } else {
    Floats values = draw_floats(size);
    // One column lies around the least weight that a product with bfloat16 inputs keeps.
    for (int64_t k = 0; rounds_inputs && columns > 1 && k < depth; ++k)
      values[k] *= k % 2 ? 0x1p-54f : 0x1p-127f;
    std::vector<Bf16> rows(size);
    for (int64_t i = 0; i < size; ++i) rows[i] = narrowed<Bf16>(values[i]);
    pack(pool, rows.data(), count, weights);
  }
}

}  // namespace headway

int main() {
  using namespace headway;
  std::printf("%d\n", kLanes);
  dots = kBuiltDots;  // tests/isa/builds.py stands in for those that the processor lacks.
  Pool pool(2);
  run_products(pool);
  run_attention(pool);
  run_moe(pool);
  run_rows(pool);
  run_delta(pool);
}
