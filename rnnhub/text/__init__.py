"""Tokenizers, tag schemes, line and sentence segmentation, and n-gram statistics."""
