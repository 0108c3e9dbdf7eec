"""Each codec's `stack` turns a file's layout of matrices into a format that the kernels know.

It takes a name, the shape ([rows, depth] or [count, rows, depth]) and perhaps one index of `count`.
"""
