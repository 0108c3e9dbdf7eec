# One module for both architectures. It links the CUDA runtime statically, and nothing of Paddle's.
enable_language(CUDA)
include(module.cmake)

add_cuda_module(_cuda 2) # kDLCUDA
# Cards after sm_90 compile its PTX as they start.
set_target_properties(_cuda PROPERTIES CUDA_ARCHITECTURES "80-real;90" CUDA_STANDARD 17
                                       CUDA_RUNTIME_LIBRARY Static)
target_include_directories(_cuda PRIVATE . ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# Contraction would let the compiler choose where to round, and choose differently per tile.
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--fmad=false>)
install(TARGETS _cuda LIBRARY DESTINATION headway/ops)
