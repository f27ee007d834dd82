"""Kernels for the CTC loss, beam search and forced alignment."""
