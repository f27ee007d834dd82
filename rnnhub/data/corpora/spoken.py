"""Conversion of a repository of WAV files to Parquet files with the columns audio, text and speaker."""

import io
import re
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

from rnnhub.data.corpora.entry import REPOSITORY_ARCHIVE
from rnnhub.data.corpora.splitting import SPLITS, hash_text
from rnnhub.utils.errors import RnnhubError

Clip = tuple[str, str, str, str]  # its split, its path in the archive, the transcript and the speaker

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
AN4_VALIDATION = ("ffmm", "fnsv", "mcel", "meab", "mjgk", "mmsh", "msjm")  # every tenth training speaker


def prepare_an4(source: Path) -> dict[str, bytes]:
    def iter_clips(archive: zipfile.ZipFile) -> Iterator[Clip]:
        files = {PurePosixPath(name).name: name for name in archive.namelist()}
        for split in ("train", "test"):
            lines = archive.read(files[f"an4_{split}.transcription"]).decode().lower()
            for text, stem, speaker in re.findall(r"(.*)\((\w+-(\w+)-b)\)", re.sub("</?s>", "", lines)):
                yield "validation" if speaker in AN4_VALIDATION else split, files[f"{stem}.wav"], text.strip(), speaker

    return _convert_to_parquet(source, "an4", iter_clips)


def prepare_fsdd(source: Path) -> dict[str, bytes]:
    def iter_clips(archive: zipfile.ZipFile) -> Iterator[Clip]:
        for name in archive.namelist():
            if match := re.search(r"/recordings/(\d)_(\w+)_(\d+)\.wav$", name):
                yield assign_fsdd_split(int(match[3])), name, DIGITS[int(match[1])], match[2]

    return _convert_to_parquet(source, "fsdd", iter_clips)


def assign_fsdd_split(take: int) -> str:
    return "test" if take < 5 else "validation" if take < 10 else "train"


def prepare_speech_commands(source: Path) -> dict[str, bytes]:
    def iter_clips(archive: zipfile.ZipFile) -> Iterator[Clip]:
        for name in archive.namelist():
            if match := re.search(r"/recipe/audio/([a-z]+)/([0-9a-f]{8})_nohash_\d+\.wav$", name):
                yield assign_commands_split(match[2]), name, match[1], match[2]

    return _convert_to_parquet(source, "speech_commands", iter_clips)


def assign_commands_split(speaker: str) -> str:
    """Assign a split by the dataset's own speaker hash, which ranges from 0 to 100."""
    percentile = hash_text(speaker) % 2**27 * 100 / (2**27 - 1)
    return "test" if percentile < 20 else "validation" if percentile < 28 else "train"


def _convert_to_parquet(
    source: Path, name: str, iter_clips: Callable[[zipfile.ZipFile], Iterator[Clip]]
) -> dict[str, bytes]:
    import pyarrow.parquet

    advice = f"Set RNNHUB_DATA_DIR to a directory that contains {name}/."
    rows: dict[str, list[dict]] = {split: [] for split in SPLITS}
    with zipfile.ZipFile(source / REPOSITORY_ARCHIVE) as archive:
        try:
            for split, path, text, speaker in sorted(iter_clips(archive)):
                audio = {"bytes": archive.read(path), "path": PurePosixPath(path).name}
                rows[split].append({"audio": audio, "text": text, "speaker": speaker})
        except KeyError as error:
            raise RnnhubError(f"The download of {name} lacks {error}. {advice}") from None
    files = {}
    for split in SPLITS:
        if not rows[split]:
            raise RnnhubError(f"The download of {name} has no clips for its {split} split. {advice}")
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows[split]), file := io.BytesIO())
        files[f"{split}.parquet"] = file.getvalue()
    return files
