"""Data sources, file formats, task readers, corpora and batch loading."""
