"""The server's limits that are independent of the task. Each `Handler` adds limits for its own requests."""

import contextlib
from collections.abc import Callable, Iterator

from rnnhub.utils.errors import RnnhubError

MAX_INPUTS = 256  # per request
MAX_JSON_VALUES = 100_000  # per body, since parsing blocks the event loop
MAX_PARAMETER_CHARACTERS = 4000
MAX_QUEUED_REQUESTS = 256  # per model
MAX_QUEUED_COST = 8  # per model, in multiples of the handler's `max_cost`
MAX_RESERVED_BYTES = 256_000_000  # over all requests in progress
UPLOAD_TIMEOUT_SECONDS = 30
STREAM_TIMEOUT_SECONDS = 180  # for server-sent events and WebSockets
MAX_WEBSOCKET_MESSAGE_BYTES = 256_000

ReserveBytes = Callable[[int], None]


class HTTPError(RnnhubError):
    """An error with an HTTP status. Any other `RnnhubError` has status 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def make_overload_error() -> HTTPError:
    return HTTPError(503, "The server is overloaded. Try again in a moment.")


class MemoryBudget:
    """A limit on received bytes. Unlike a limit on connections, it does not let slow clients block others."""

    def __init__(self) -> None:
        self.reserved_bytes = 0

    @contextlib.contextmanager
    def open_reservation(self) -> Iterator[ReserveBytes]:
        """Yield a function that reserves a number of bytes until the context exits."""
        total = 0

        def reserve_bytes(count: int) -> None:
            nonlocal total
            if self.reserved_bytes + count > MAX_RESERVED_BYTES:
                raise make_overload_error()
            total, self.reserved_bytes = total + count, self.reserved_bytes + count

        try:
            yield reserve_bytes
        finally:
            self.reserved_bytes -= total
