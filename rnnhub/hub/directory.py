"""Writing of a model directory without replacing any file that rnnhub did not write."""

import os
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, MODEL_FILE_NAMES, Manifest, read_model_file
from rnnhub.utils.atomic import replace_files
from rnnhub.utils.errors import RnnhubError

_CARD_CHECKSUM = re.compile(rb"^# rnnhub-crc32: (.*)\n", re.MULTILINE)
_CARD_LAYOUT = (b"\nlibrary_name: rnnhub\n", b"\n## Use\n", b"\n## Model\n", b"\n## Limits\n")


def add_card_checksum(card: str) -> bytes:
    """Add a checksum comment to the card's YAML metadata, which reveals later edits."""
    content = card.encode()
    return content.replace(b"\n---\n", b"\n# rnnhub-crc32: %b\n---\n" % _compute_card_checksum(content), 1)


def find_replaceable_files(directory: Path) -> set[str]:
    """Return the file names of the rnnhub model in `directory`, except a card that has been edited."""
    try:
        names = {CONFIG_NAME, *Manifest.read(directory).data_files}
    except RnnhubError:
        names = set()
    return names | {CARD_NAME} if _is_generated_card(directory, has_model=bool(names)) else names


def check_replaceable(directory: Path, names: Iterable[str], replaceable: Collection[str]) -> None:
    """Raise if writing `names` in `directory` would replace a file that is not in `replaceable`."""
    for name in names:
        if name not in replaceable and os.path.lexists(directory / name):
            raise RnnhubError(
                f"{directory / name} was not written by rnnhub or has been edited, so it is not replaced. "
                "Move it, or choose another output directory."
            )


def write_model_files(directory: Path, contents: dict[str, bytes], replaceable: Collection[str]) -> None:
    """Write `contents`, and remove the files in `replaceable` that the new model does not have."""
    check_replaceable(directory, contents, replaceable)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        # The config is renamed first, so that its checksums expose a directory that a crash has left mixed.
        replace_files(directory, {name: contents[name] for name in MODEL_FILE_NAMES if name in contents})
        for name in set(replaceable) - contents.keys():
            (directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise RnnhubError(f"Cannot save the model in {directory}: {error.strerror}.") from None


def _is_generated_card(directory: Path, has_model: bool) -> bool:
    """Verify the card's checksum. Format 1 may have none, and then needs a model and the generated section layout."""
    try:
        content = read_model_file(directory, CARD_NAME).replace(b"\r\n", b"\n")  # git may convert the line endings
    except RnnhubError:
        return False
    if match := _CARD_CHECKSUM.search(content):
        return match[1] == _compute_card_checksum(content.replace(match[0], b"", 1))
    return has_model and all(part in content for part in _CARD_LAYOUT)


def _compute_card_checksum(content: bytes) -> bytes:
    """Exclude the model's name in the example, which an upload rewrites."""
    return b"%08x" % zlib.crc32(re.sub(rb"rnnhub\.pipeline\(.*", b"", content, count=1))
