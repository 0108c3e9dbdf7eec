// Lets a bound function take Python's own tensors, weights and named tuples.
#pragma once

#include <typeinfo>

#include "arguments.h"

namespace nanobind::detail {

// Makes a T from its Python object. DLPack costs microseconds, so an object that takes attributes
// keeps its T for later calls. A NumPy array does not, since the two would hold each other.
template <class T>
struct kept_caster {
  using Value = T;
  static constexpr auto Name = const_name("object");
  template <class Wanted>
  using Cast = std::conditional_t<std::is_pointer_v<Wanted>, const T*, const T&>;
  template <class Wanted>
  static constexpr bool can_cast() {
    return true;
  }

  bool from_python(handle source, uint32_t flags, cleanup_list*) noexcept {
    if (source.is_none()) return flags & uint32_t(cast_flags::accepts_none);
    try {
      owner_ = kept_or_made(source);
      value_ = static_cast<const T*>(borrow<capsule>(owner_).data());
    } catch (python_error& error) {
      error.discard_as_unraisable(source);  // It is printed, before nanobind's TypeError.
    } catch (const std::exception&) {       // Such as for an array that is not contiguous.
    }
    return value_ != nullptr;
  }

  explicit operator const T*() const { return value_; }
  explicit operator const T&() const { return *value_; }

 private:
  static object kept_or_made(handle source) {
    static const handle key = PyUnicode_InternFromString(typeid(T).name());  // It names the module.
    const object attributes = getattr(source, "__dict__", none());
    const bool keeps = !attributes.is_none() && !PyObject_CheckBuffer(source.ptr());
    if (PyObject* kept = keeps ? PyDict_GetItem(attributes.ptr(), key.ptr()) : nullptr) {
      return borrow(kept);
    }
    capsule made(new T(source), [](void* value) noexcept { delete static_cast<T*>(value); });
    if (keeps) attributes[key] = made;
    return made;
  }

  object owner_;
  const T* value_ = nullptr;
};

template <>
struct type_caster<headway::Buffer> : kept_caster<headway::Buffer> {};
template <>
struct type_caster<headway::Packed> : kept_caster<headway::Packed> {};
template <>
struct type_caster<headway::Fields> : kept_caster<headway::Fields> {};

}  // namespace nanobind::detail
