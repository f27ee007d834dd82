"""User-facing exceptions."""

import difflib
from collections.abc import Iterable


class RnnhubError(Exception):
    """An error that the user can correct. Its message is one line that names the cause."""

    exit_code = 1


class RunInterruptedError(RnnhubError):
    """A signal stopped the run, which shut down cleanly."""

    def __init__(self, message: str, signal: int = 0) -> None:
        super().__init__(message)
        self.exit_code = 128 + signal  # the shell's convention, so that a job script can identify the signal


def make_unknown_name_error(kind: str, name: object, choices: Iterable[str], advice: str = "") -> RnnhubError:
    """Build the error for a `name` that is not in `choices`. It suggests the closest choice, or lists them all."""
    choices = sorted(choices)
    matches = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(choices)}."
    return RnnhubError(f"Unknown {kind} {name!r}. {hint} {advice}".strip())
