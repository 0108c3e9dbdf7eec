// Rows on a link, in the width that the next product reads. What arrives is not what was sent, but
// that product rounds both to the same operands.
#pragma once

#include "../weights.h"
#include "link.h"

namespace headway {

class NarrowRows {
 public:
  // Of the inputs of products with such weights.
  NarrowRows(Format format, bool rounds_inputs, int64_t depth)
      : depth_(depth),
        item_bytes_(!rounds_inputs                ? 4
                    : format == Format::kBfloat16 ? 2
                                                  : 1) {}

  int64_t row_bytes() const {
    return item_bytes_ == 1 ? ceil_div(depth_, kGroup) * sizeof(Levels) : depth_ * item_bytes_;
  }

  void put(Link& link, const float* row) const {
    if (item_bytes_ == 4) return link.put(row, row_bytes());
    char* bytes = scratch();
    if (item_bytes_ == 2) {
      for (int64_t i = 0; i < depth_; i += kLanes) {
        store_low_halves(bytes + 2 * i, Bits(bfloat16_operand(load(row + i, depth_ - i))) >> 16);
      }
    } else {
      for (int64_t i = 0; i < depth_; i += kGroup) {
        reinterpret_cast<Levels*>(bytes)[i / kGroup].round(row + i, depth_ - i);
      }
    }
    link.put(bytes, row_bytes());
  }

  void get(Link& link, float* row) const {
    if (item_bytes_ == 4) return link.get(row, row_bytes());
    char* bytes = scratch();
    link.get(bytes, row_bytes());
    if (item_bytes_ == 2) {
      for (int64_t i = 0; i < depth_; i += kLanes) {
        store(row + i, load(reinterpret_cast<const Bf16*>(bytes) + i), depth_ - i);
      }
    } else {
      for (int64_t i = 0; i < depth_; i += kGroup) {
        reinterpret_cast<const Levels*>(bytes)[i / kGroup].widen(row + i, depth_ - i);
      }
    }
  }

 private:
  // A group of inputs as `quantise` leaves it.
  struct Levels {
    float top;  // The largest size, from which the scale follows.
    uint32_t quads[kQuads];

    void round(const float* values, int64_t count) {
      float padded[kGroup];
      for (int i = 0; i < kGroup; i += kLanes) {
        store(padded + i, i < count ? load(values + i, count - i) : Vec{});
      }
      Wholes levels[kGroup / kLanes];
      quantise(padded, INT8_MAX, levels);
      top = largest_size(padded);
      for (int i = 0; i < kQuads / kLanes; ++i) {
        store(reinterpret_cast<float*>(quads) + i * kLanes, Vec(quads_of(levels, i)));
      }
    }

    // Values that have the same top and the same levels.
    void widen(float* values, int64_t count) const {
      if (!has_levels(top)) {
        std::fill_n(values, std::min<int64_t>(count, kGroup), 0.0f);
        values[0] = top;
        return;
      }
      for (int i = 0; i < kGroup && i < count; i += kLanes) {
        const Bits bytes = read_as<Bits>(quads + i % kQuads) << (24 - 8 * (i / kQuads));
        const Vec levels = __builtin_convertvector(Wholes(bytes) >> 24, Vec);
        store(values + i, levels / float{INT8_MAX} * top, count - i);
      }
    }
  };

  char* scratch() const {
    thread_local Scratch room;
    return reinterpret_cast<char*>(room.floats(depth_ + kGroup));
  }

  const int64_t depth_, item_bytes_;
};

}  // namespace headway
