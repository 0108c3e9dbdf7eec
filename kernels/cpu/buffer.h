// A tensor taken once by DLPack and then passed to kernels at no cost.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "vec.h"

namespace headway {
// Each instruction set is its own Python module, and nanobind tells classes apart by their names.
inline namespace HEADWAY_MODULE {

constexpr int64_t kAny = -1;

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

class Buffer {
 public:
  using Array = nanobind::ndarray<nanobind::c_contig, nanobind::device::cpu>;
  explicit Buffer(Array array) : array_(std::move(array)) {}

  int64_t size(size_t axis) const {
    require(axis < array_.ndim(), "a tensor has too few dimensions");
    return array_.shape(axis);
  }

  template <class T>
  bool holds() const {
    using nanobind::dlpack::dtype_code;
    if constexpr (std::is_same_v<T, Bf16>) {  // NumPy has no bfloat16, and gives its bits as int16.
      return holds<int16_t>() ||
             array_.dtype() == nanobind::dlpack::dtype{uint8_t(dtype_code::Bfloat), 16, 1};
    } else {
      return array_.dtype() == nanobind::dtype<T>();
    }
  }

  // The elements, once their type and shape are as the kernel expects.
  template <class T>
  T* as(const char* name, std::initializer_list<int64_t> shape) const {
    if (!holds<T>()) throw std::invalid_argument(std::string(name) + " has the wrong dtype");
    bool fits = shape.size() == array_.ndim();
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      fits = shape.begin()[axis] == kAny || shape.begin()[axis] == size(axis);
    }
    if (!fits) throw std::invalid_argument(std::string(name) + " has the wrong shape");
    return static_cast<T*>(array_.data());
  }

  // A vector of int32 whose every element is in [low, high).
  const int32_t* within(const char* name, int64_t count, int64_t low, int64_t high) const {
    const int32_t* values = as<int32_t>(name, {count});
    if (std::any_of(values, values + size(0), [&](int32_t v) { return v < low || v >= high; })) {
      throw std::invalid_argument(std::string(name) + " has a value out of range");
    }
    return values;
  }

  // `parts` + 1 rising offsets that cut [0, total) into parts.
  const int32_t* offsets(const char* name, int64_t parts, int64_t total) const {
    const int32_t* values = as<int32_t>(name, {parts + 1});
    if (parts < 0 || values[0] != 0 || values[parts] != total ||
        !std::is_sorted(values, values + parts + 1)) {
      throw std::invalid_argument(std::string(name) + " must rise from 0 to the total");
    }
    return values;
  }

  // For large tensors, before they are first written: streaming them would otherwise miss the TLB.
  void ask_for_huge_pages() const {
#ifdef MADV_HUGEPAGE
    constexpr int64_t kHugePage = 2 << 20;
    const auto address = reinterpret_cast<int64_t>(array_.data());
    const int64_t begin = round_up(address, kHugePage),
                  end = (address + array_.nbytes()) / kHugePage * kHugePage;
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }

 private:
  Array array_;
};

}  // namespace HEADWAY_MODULE
}  // namespace headway
