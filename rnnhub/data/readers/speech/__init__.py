"""Readers of speech manifests and directory layouts."""
