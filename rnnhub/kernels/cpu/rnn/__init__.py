"""The forward and backward kernels of a recurrent layer, for any cell."""
