"""A tensor is Paddle's in a worker. The oracle and the CUDA kernels also run with no Paddle."""

from typing import Any

Tensor = Any
