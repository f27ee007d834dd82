"""CUDA kernels in Triton, generated from the same programs as the CPU kernels."""
