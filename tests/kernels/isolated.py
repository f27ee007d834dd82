"""Subprocess execution of test functions that can crash or require a new interpreter."""

import os
import sys
from pathlib import Path
from subprocess import PIPE, Popen

ROOT = Path(__file__).parents[2]


def start_isolated(function, **environment):
    code = f"import runpy; runpy.run_path({function.__code__.co_filename!r})[{function.__name__!r}]()"
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    return Popen(command, cwd=ROOT, env=os.environ | environment, stdout=PIPE, stderr=PIPE, text=True)


def finish_isolated(process):
    """Wait for `process`, assert that it succeeded, and return its standard output."""
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output.strip()


def run_isolated(function, **environment):
    return finish_isolated(start_isolated(function, **environment))
