"""Recurrent, CRF and dense operations: reference implementations, and kernels for the CPU and CUDA."""
