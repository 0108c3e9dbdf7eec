# What the extension shares with the tests' emulated build of the same sources.
set(cuda_folder ${CMAKE_CURRENT_LIST_DIR})
file(GLOB cuda_kernels CONFIGURE_DEPENDS ${cuda_folder}/*.cu)
file(GLOB cuda_headers CONFIGURE_DEPENDS ${cuda_folder}/*.h)

# `dlpack_device` is the type of device that the module takes tensors from.
function(add_cuda_module module dlpack_device)
  set(bindings ${cuda_folder}/bindings.cpp)
  # Ranks compare this digest before they exchange activations.
  set(digest "")
  foreach(path IN LISTS bindings cuda_kernels cuda_headers)
    file(SHA256 ${path} one)
    string(SHA256 digest "${digest}${one}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  endforeach()
  string(SUBSTRING ${digest} 0 12 digest)

  nanobind_add_module(${module} NOMINSIZE NOSTRIP ${bindings} ${cuda_kernels} ${ARGN})
  set_property(SOURCE ${bindings} PROPERTY COMPILE_DEFINITIONS HEADWAY_MODULE=${module}
               HEADWAY_DLPACK_DEVICE=${dlpack_device} HEADWAY_SOURCE_DIGEST="${digest}")
  target_compile_options(${module} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra>)
endfunction()
