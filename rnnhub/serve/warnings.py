"""A response header for a pipeline's warnings, since Hugging Face's formats have no field for them."""

import json
import threading
from collections.abc import Iterable
from typing import Any

from rnnhub.data.columns import capture_warnings, warn_once
from rnnhub.tasks.base.handler import Handler
from rnnhub.utils.settings import Settings

WARNINGS_HEADER = "x-rnnhub-warnings"
MAX_HEADER_BYTES = 3000  # proxies commonly limit all of a response's headers to 4 kB
MAX_MESSAGE_LENGTH = 240  # characters, of up to 12 bytes each in JSON

_collector_lock = threading.Lock()  # `warn_once` has one cache and one logger for all threads


def predict_with_warnings(items: list[Any], handler: Handler, parameters: Settings) -> list[tuple[Any, list[str]]]:
    """Return each item's result, and the warnings that it caused."""
    if not handler.emits_warnings:
        return [(result, []) for result in handler.predict_batch(items, parameters)]
    with _collector_lock, capture_warnings() as messages:
        warn_once.cache_clear()  # an earlier request may have caused the same warning
        results = handler.predict_batch(items, parameters)
    if messages and len(items) > 1:  # the items may come from different clients
        return [pair for item in items for pair in predict_with_warnings([item], handler, parameters)]
    return [(result, messages) for result in results]


def build_warning_headers(messages: Iterable[str]) -> dict[str, str]:
    """Return a header whose value is an ASCII JSON array, with as many messages as fit in `MAX_HEADER_BYTES`."""
    headers, included = {}, []
    for message in messages:
        included.append(message[:MAX_MESSAGE_LENGTH])
        if len(value := json.dumps(included)) > MAX_HEADER_BYTES:
            break
        headers[WARNINGS_HEADER] = value
    return headers
