import pytest


def sample_grid(values, *selected):
    """Return `values` as parameters. Only `make test-full` runs those that are not `selected`."""
    assert set(selected) <= set(values)
    return [value if value in selected else pytest.param(value, marks=pytest.mark.exhaustive) for value in values]
