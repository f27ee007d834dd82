"""Decoding: sampling, beam search and CTC decoding."""
