"""CPU kernels: vectorized, multithreaded Python that Numba compiles."""
