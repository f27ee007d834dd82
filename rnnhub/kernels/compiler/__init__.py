"""The cell compiler, which traces, differentiates and schedules a cell's function."""
