"""Numeric tables, timestamps, time grids and scaling."""
