"""Readers that turn a source into one task's records."""
