"""The expected checksums of downloaded and prepared corpora."""

import gzip
import hashlib
import json
from pathlib import Path, PurePosixPath

# Each maps a corpus's directory name to {file name: checksum}.
_CHECKSUMS = json.loads(Path(__file__).with_name("checksums.json").read_bytes())
DOWNLOAD_CHECKSUMS: dict[str, dict[str, str]] = _CHECKSUMS["downloads"]  # of the bytes, as "algorithm:digest"
CONTENT_CHECKSUMS: dict[str, dict[str, str]] = _CHECKSUMS["contents"]  # from `compute_content_checksum`


def compute_content_checksum(path: Path) -> str:
    """Return the SHA-256 of a file's sorted, non-empty lines, which ignores compression, line endings and row order.

    A Parquet file has a line for each clip, with its name, transcript and speaker but not its audio.
    """
    if path.suffix == ".parquet":
        import pyarrow.parquet

        table = pyarrow.parquet.read_table(path, columns=["audio.path", "text", "speaker"])
        rows = zip(*(column.to_pylist() for column in table.columns), strict=True)
        lines = [f"{PurePosixPath(name).stem}\t{text}\t{speaker}".encode() for name, text, speaker in rows]
    else:
        content = path.read_bytes()
        lines = (gzip.decompress(content) if path.suffix == ".gz" else content).splitlines()
    return hashlib.sha256(b"\n".join(sorted(filter(None, lines)))).hexdigest()
