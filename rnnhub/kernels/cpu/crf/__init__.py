"""Kernels for the linear-chain CRF."""
