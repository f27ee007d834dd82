"""Detection of a test split that was published without its labels, targets or transcripts."""

from collections.abc import Callable, Iterable

from rnnhub.utils.errors import RnnhubError


class UnlabeledError(RnnhubError):
    """A whole split has inputs, but no labels, targets or transcripts."""


def is_unlabeled(read_flags: Callable[[], Iterable[bool]]) -> bool:
    """Return whether a split has records and none is labeled. `read_flags` yields whether each record is labeled."""
    try:
        flags = iter(read_flags())
        return not next(flags, True) and not any(flags)
    except UnlabeledError:
        return True
    except RnnhubError:
        return False  # raised again if the split is used
