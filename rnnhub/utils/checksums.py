"""CRC-32 checks that detect corrupt files."""

import os
import time
import zipfile
import zlib
from pathlib import Path

TIMESTAMP_RESOLUTION_SECONDS = 2  # of the coarsest file system

_known_crcs: dict[tuple[Path, tuple[int, ...]], int] = {}


def get_cached_crc(path: Path) -> int:
    """Return the file's CRC-32. A run checks a file many times, so it is read again only if its status has changed."""
    status = path.stat()
    if time.time() - status.st_ctime < TIMESTAMP_RESOLUTION_SECONDS:  # a second write may get the same timestamp
        return compute_crc(path)
    version = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if (path, version) not in _known_crcs:
        _known_crcs[path, version] = compute_crc(path)
    return _known_crcs[path, version]


def compute_crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            crc = zlib.crc32(block, crc)
    return crc


def find_corrupt_record(path: str | os.PathLike[str]) -> str | None:
    """Return the first record of a `torch.save` archive that fails its CRC, which `torch.load` does not check.

    None also if there are no CRCs: `path` is not a local archive, or it was saved with `compute_crc32` disabled.
    """
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        return archive.testzip() if any(record.CRC for record in archive.infolist()) else None
