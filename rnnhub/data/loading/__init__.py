"""Encoded datasets, validation holdout and batching."""
