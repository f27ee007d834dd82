"""Download of a corpus's source files with pooch, which retries a failed transfer and rejects a wrong checksum."""

import logging
import os
import shutil
import tarfile
import urllib.parse
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from rnnhub.data.corpora.checksums import DOWNLOAD_CHECKSUMS
from rnnhub.data.corpora.entry import REPOSITORY_ARCHIVE, Corpus, GitHubSource, OpenSlrSource
from rnnhub.data.formats.files import summarize_error
from rnnhub.utils.errors import RnnhubError

logger = logging.getLogger(__name__)

GITHUB_FILES = "https://raw.githubusercontent.com"
GITHUB_ARCHIVES = "https://codeload.github.com"
OPENSLR = "https://www.openslr.org/resources"
RETRY_COUNT, TIMEOUT_SECONDS = 2, 60

_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, KeyError)


def download_corpus(corpus: Corpus, source: GitHubSource | OpenSlrSource, directory: Path) -> None:
    logger.info("Downloading %s from %s. %s", corpus.title, source.url, corpus.terms)
    checksums = DOWNLOAD_CHECKSUMS.get(corpus.directory_name, {})
    try:
        if isinstance(source, GitHubSource):
            _download_from_github(source, directory, checksums)
        else:
            _download_from_openslr(source, directory, checksums)
    except (OSError, ValueError, *_ARCHIVE_ERRORS) as error:  # pooch raises ValueError for a wrong checksum
        raise RnnhubError(
            f"Cannot download {corpus.name} from {source.url}: {summarize_error(error)}. "
            f"To use a local copy, set RNNHUB_DATA_DIR to a directory that contains {corpus.directory_name}/."
        ) from None


def _download_file(url: str, path: Path, checksum: str | None) -> Path:
    import pooch

    registry = pooch.Pooch(path.parent, "", {path.name: checksum}, {path.name: url}, retry_if_failed=RETRY_COUNT)
    return Path(registry.fetch(path.name, downloader=pooch.HTTPDownloader(chunk_size=2**20, timeout=TIMEOUT_SECONDS)))


def _download_from_github(source: GitHubSource, directory: Path, checksums: dict[str, str]) -> None:
    def download_path(path: str, name: str) -> Path:
        url = f"{GITHUB_FILES}/{source.repository}/{source.commit}/{urllib.parse.quote(path)}"
        return _download_file(url, directory / name, checksums.get(name))

    if source.files is None:  # GitHub generates this archive on request, and does not guarantee its bytes
        url = f"{GITHUB_ARCHIVES}/{source.repository}/zip/{source.commit}"
        with zipfile.ZipFile(_download_file(url, directory / REPOSITORY_ARCHIVE, None)) as archive:
            if corrupt_name := archive.testzip():
                raise zipfile.BadZipFile(f"the CRC-32 of {corrupt_name} does not match")
    elif source.archive:
        archive_path = download_path(source.archive, PurePosixPath(source.archive).name)
        with zipfile.ZipFile(archive_path) as archive:
            for name, path in source.files.items():
                (directory / name).write_bytes(archive.read(path))
        archive_path.unlink()
    else:
        for name, path in source.files.items():
            download_path(path, name)


def _download_from_openslr(source: OpenSlrSource, directory: Path, checksums: dict[str, str]) -> None:
    for path in source.archives:
        name = PurePosixPath(path).name
        archive_path = _download_file(f"{OPENSLR}/{path}", directory / name, checksums[name])
        logger.info("Extracting %s.", name)
        # Extraction filters need Python 3.11.4. The mandatory checksum already excludes any other archive.
        shutil.unpack_archive(archive_path, directory)
        archive_path.unlink()
    for old_path, new_path in source.moves.items():
        os.renames(directory / "LibriSpeech" / old_path, directory / "LibriSpeech" / new_path)
