cmake_minimum_required(VERSION 3.18)
project(headway LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(protos)
add_subdirectory(kernels/cpu)

option(HEADWAY_CUDA "Also build the CUDA kernels, which needs nvcc" OFF)
if(HEADWAY_CUDA)
  add_subdirectory(kernels/cuda)
endif()
