"""Compiled decoding steps: a tracer, the traced program, and its interpreter."""
