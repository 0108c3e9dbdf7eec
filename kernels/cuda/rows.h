// Moves chosen rows of a matrix, on their way to or from the host.
#pragma once

#include "common.h"

namespace headway {

// packed[i] = matrix[indices[i]]
void gather_rows(cudaStream_t stream, const float* matrix, const int32_t* indices, int count,
                 int width, float* packed);

// matrix[indices[i]] = packed[i]
void scatter_rows(cudaStream_t stream, const float* packed, const int32_t* indices, int count,
                  int width, float* matrix);

}  // namespace headway
