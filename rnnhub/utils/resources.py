"""Files that ship with the package."""

from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def get_bundled_directory(name: str) -> Path:
    """Return `model_cards`, `recipes` or `samples`: inside the package in a wheel, beside it in a checkout."""
    wheel_directory = PACKAGE_DIRECTORY / "bundled" / name
    return wheel_directory if wheel_directory.is_dir() else PACKAGE_DIRECTORY.parent / name
