"""Virtual environments for peers whose requirements conflict with rnnhub's."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path
from typing import NamedTuple

from rnnhub.utils.cache import compute_digest, get_cache_directory


class Environment(NamedTuple):
    python: Path
    packages: Path


def get_environment(*requirements: str) -> Environment:
    """Return the cached environment for the pip arguments `requirements`, creating it if needed.

    It falls back on the project's packages, so little is installed and both implementations use the same torch.
    """
    directory = get_cache_directory("peers") / compute_digest(requirements, site.getsitepackages())
    paths = sysconfig.get_paths("venv", {"base": str(directory), "platbase": str(directory)})
    environment, marker_path = (
        Environment(Path(paths["scripts"], "python"), Path(paths["purelib"])),
        directory / "finished",
    )
    if not marker_path.exists():
        venv.create(directory, clear=True, symlinks=True, with_pip=True)
        (environment.packages / "project.pth").write_text("\n".join(site.getsitepackages()), "utf-8")
        options = ["--quiet", "--no-compile", "--no-warn-conflicts", "--disable-pip-version-check"]
        subprocess.run([environment.python, "-m", "pip", "install", *options, *requirements], check=True)
        marker_path.touch()
    return environment
