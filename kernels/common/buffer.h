// A tensor, taken by DLPack.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace headway {

struct F16;

// nanobind tells classes apart by their names, and a process can load several modules.
inline namespace HEADWAY_MODULE {

constexpr int kAny = -1;
constexpr int kMaxExtent = HEADWAY_MAX_EXTENT;  // Of one axis. The build sets it.

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(rule);
}

using Shape = std::initializer_list<int64_t>;

// What DLPack takes for a tensor of the module's device. Each module defines it.
nanobind::object export_tensor(nanobind::handle tensor);

class Buffer {
 public:
  Buffer() = default;

  // From a tensor, or from a NumPy array.
  explicit Buffer(nanobind::handle source)
      : array_(nanobind::cast<Array>(
            PyObject_CheckBuffer(source.ptr()) ? nanobind::borrow(source) : export_tensor(source),
            /*convert=*/false)) {}

  int size(size_t axis) const {
    require(axis < array_.ndim(), "a tensor has too few dimensions");
    require(array_.shape(axis) <= kMaxExtent, "a tensor's axis is too long");
    return int(array_.shape(axis));
  }
  size_t bytes() const { return array_.nbytes(); }

  // Any other 16-bit type is a module's Bf16. NumPy has none, and gives the bits as int16.
  template <class T>
  bool holds() const {
    using nanobind::dlpack::dtype, nanobind::dlpack::dtype_code;
    if constexpr (std::is_same_v<T, F16>) {
      return array_.dtype() == dtype{uint8_t(dtype_code::Float), 16, 1};
    } else if constexpr (sizeof(T) == 2) {
      const dtype bfloat16{uint8_t(dtype_code::Bfloat), 16, 1};
      return array_.dtype() == bfloat16 || array_.dtype() == nanobind::dtype<int16_t>();
    } else {
      return array_.dtype() == nanobind::dtype<T>();
    }
  }

  // The memory, once it is known to be on this GPU, or on the host.
  void* device_memory(const char* name, int gpu) const {
    expect(array_.device_type() == HEADWAY_DLPACK_DEVICE && array_.device_id() == gpu, name,
           " is not on the kernels' GPU");
    return array_.data();
  }
  void* host_memory(const char* name) const {
    expect(array_.device_type() == nanobind::device::cpu::value, name, " is not on the host");
    return array_.data();
  }

  // The elements, once their place, type and shape are as the kernel expects.
  template <class T>
  T* on_device(const char* name, int gpu, Shape shape) const {
    T* elements = typed<T>(device_memory(name, gpu), name, shape);
    expect(sizeof(T) != 2 || uintptr_t(elements) % 16 == 0, name, " is not aligned to 16 bytes");
    return elements;
  }
  template <class T>
  T* on_host(const char* name, Shape shape) const {
    return typed<T>(host_memory(name), name, shape);
  }

  // A host vector of int32 whose every element is in [low, high).
  const int32_t* within(const char* name, int count, int64_t low, int64_t high) const {
    const int32_t* values = on_host<int32_t>(name, {count});
    expect(std::all_of(values, values + count, [&](int32_t v) { return low <= v && v < high; }),
           name, " has a value out of range");
    return values;
  }

  // `parts` + 1 increasing offsets, on the host, that cut [0, total) into parts.
  const int32_t* offsets(const char* name, int parts, int total) const {
    const int32_t* values = on_host<int32_t>(name, {parts + 1});
    expect(parts >= 0 && values[0] == 0 && values[parts] == total &&
               std::is_sorted(values, values + parts + 1),
           name, " must rise from 0 to the total");
    return values;
  }

 private:
  using Array = nanobind::ndarray<nanobind::c_contig>;

  static void expect(bool holds, const char* name, const char* fault) {
    if (!holds) throw std::invalid_argument(std::string(name) + fault);
  }

  template <class T>
  T* typed(void* data, const char* name, Shape shape) const {
    expect(holds<T>(), name, " has the wrong dtype");
    bool fits = shape.size() == array_.ndim();
    for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
      fits = shape.begin()[axis] == kAny || shape.begin()[axis] == int64_t(array_.shape(axis));
    }
    expect(fits, name, " has the wrong shape");
    return static_cast<T*>(data);
  }

  Array array_;
};

using In = const Buffer&;

}  // namespace HEADWAY_MODULE
}  // namespace headway
