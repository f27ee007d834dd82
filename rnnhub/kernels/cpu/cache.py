"""The disk cache of compiled kernels.

Numba caches only functions defined in a real file, and detects changes to that file alone. Every entry point is
therefore a small generated module, in a directory keyed by its source, the kernels' source and the processor.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from numba.core import caching, serialize

from rnnhub.kernels.compiler.codegen import load_module
from rnnhub.kernels.cpu.simd import PROCESSOR
from rnnhub.utils.atomic import replace_files
from rnnhub.utils.cache import compute_digest, compute_source_digest, get_cache_entry

_HASH_BYTES = hashlib.sha256().digest_size
_import_lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # a fork waits for another thread's compilation, whose locks it would inherit
    os.register_at_fork(
        before=_import_lock.acquire, after_in_parent=_import_lock.release, after_in_child=_import_lock.release
    )


def import_source(source: str) -> ModuleType:
    """Import generated `source` as a module, whose functions may use Numba's `cache=True`."""
    key = compute_digest(source, compute_source_digest("kernels"), PROCESSOR, numba.__version__, sys.version)
    name = f"rnnhub_kernel_{key}"

    def write_source(directory: Path) -> None:
        (directory / "kernel.py").write_text(source, "utf-8")

    with _import_lock:
        if name not in sys.modules:
            try:
                with _use_verified_cache_files():
                    load_module(name, source, str(get_cache_entry("kernels", key, write_source) / "kernel.py"))
            except Exception:  # Numba reports an unusable cache directory with errors of many types
                load_module(name, source.replace("cache=True", "cache=False"), f"<{name}>")
        return sys.modules[name]


class _VerifiedCacheFile:
    """A replacement for Numba's `IndexDataCacheFile`, which has no checksums and so executes corrupt machine code.

    Each signature has one file: the SHA-256 of a pickle, followed by the pickle.
    """

    def __init__(self, cache_path: str, filename_base: str, source_stamp: Any) -> None:
        self.directory, self.filename_base, self.source_stamp = Path(cache_path), filename_base, source_stamp

    def load(self, key: Any) -> Any:
        """Return the cached data, or None if the file is missing or corrupt, so that Numba recompiles it."""
        try:
            content = (self.directory / self._get_filename(key)).read_bytes()
        except OSError:
            return None
        expected_hash, payload = content[:_HASH_BYTES], content[_HASH_BYTES:]
        return pickle.loads(payload) if hashlib.sha256(payload).digest() == expected_hash else None

    def save(self, key: Any, data: Any) -> None:
        payload = serialize.dumps(data)
        with contextlib.suppress(OSError):  # on a full disk, the compiled function is still usable
            replace_files(self.directory, {self._get_filename(key): hashlib.sha256(payload).digest() + payload})

    def _get_filename(self, key: Any) -> str:
        return f"{self.filename_base}.{compute_digest(key, self.source_stamp, numba.__version__)}.nbc"


@contextlib.contextmanager
def _use_verified_cache_files() -> Iterator[None]:
    """Patch Numba's cache file class, which has no option. Functions decorated in the block keep the patched class."""
    original = caching.IndexDataCacheFile
    caching.IndexDataCacheFile = _VerifiedCacheFile  # type: ignore[misc, assignment]
    try:
        yield
    finally:
        caching.IndexDataCacheFile = original  # type: ignore[misc]
