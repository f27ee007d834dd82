"""The base classes and helpers that tasks share."""
