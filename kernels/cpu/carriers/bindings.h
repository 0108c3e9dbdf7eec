// The carriers' part of the Python module.
#pragma once

#include <nanobind/nanobind.h>

#include "../pool.h"

namespace headway {
inline namespace HEADWAY_MODULE {

// nanobind tells classes apart by their names, so each module needs types of its own.
struct BoundPool : Pool {
  using Pool::Pool;
};

void define_carriers(nanobind::module_& m);

}  // namespace HEADWAY_MODULE
}  // namespace headway
