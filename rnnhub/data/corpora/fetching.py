"""Resolution of a corpus name to a verified directory of its splits."""

import logging
import os
import shutil
import zlib
from dataclasses import astuple
from pathlib import Path

from rnnhub.data.corpora.catalog import CORPORA
from rnnhub.data.corpora.checksums import CONTENT_CHECKSUMS, compute_content_checksum
from rnnhub.data.corpora.downloading import download_corpus
from rnnhub.data.corpora.entry import Corpus, GitHubSource, OpenSlrSource, Preparation
from rnnhub.data.split_source import hash_files, list_visible_entries
from rnnhub.utils.cache import compute_digest, compute_source_digest, get_cache_entry
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error

logger = logging.getLogger(__name__)


def locate(name: str) -> Path:
    """Return the directory of a corpus's splits.

    Args:
        name: A key of `CORPORA`.

    Returns:
        The corpus's directory under `RNNHUB_DATA_DIR` if it exists; otherwise a cache entry, which the first call
        downloads and prepares.
    """
    if name not in CORPORA:
        raise make_unknown_name_error("corpus", name, CORPORA)
    corpus = CORPORA[name]
    root = os.environ.get("RNNHUB_DATA_DIR")
    if root and (local_directory := Path(root, corpus.directory_name).expanduser()).is_dir():
        return local_directory.absolute()
    if isinstance(corpus.source, GitHubSource | OpenSlrSource):
        sources = [_get_download(corpus, corpus.source)]
    else:
        sources = [locate(source.name) for source in corpus.source]
    return _get_prepared(corpus, corpus.prepare, sources) if corpus.prepare else sources[0]


def _get_download(corpus: Corpus, source: GitHubSource | OpenSlrSource) -> Path:
    def populate(directory: Path) -> None:
        download_corpus(corpus, source, directory)
        if not corpus.prepare:
            _verify_contents(corpus, directory)

    return get_cache_entry("corpora", f"{corpus.directory_name}-{compute_digest(astuple(source))}", populate)


def _get_prepared(corpus: Corpus, prepare: Preparation, sources: list[Path]) -> Path:
    def populate(directory: Path) -> None:
        logger.info("Preparing %s.", corpus.title)
        for name, content in prepare(*sources).items():
            (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        try:
            _verify_contents(corpus, directory)
        except RnnhubError:
            if not corpus.source_corpora:  # the one source is then a cache entry, which the next call downloads again
                shutil.rmtree(sources[0], ignore_errors=True)
            raise

    expected_checksums = CONTENT_CHECKSUMS.get(corpus.directory_name)
    key = compute_digest(*map(_hash_directory, sources), expected_checksums, compute_source_digest("data/corpora"))
    return get_cache_entry("corpora", f"{corpus.name}-{key}", populate)


def _hash_directory(directory: Path) -> str:
    """Hash the directory's files, with the same result for gzipped and plain ones."""
    paths = filter(Path.is_file, list_visible_entries(directory))
    return hash_files((path.name.removesuffix(".gz"), path) for path in paths)


def _verify_contents(corpus: Corpus, directory: Path) -> None:
    for name, expected in CONTENT_CHECKSUMS.get(corpus.directory_name, {}).items():
        try:
            actual = compute_content_checksum(directory / name)
        except (OSError, EOFError, zlib.error):
            actual = "none (unreadable)"
        if actual != expected:
            sources = ", ".join(source.name for source in corpus.source_corpora) or corpus.url
            raise RnnhubError(
                f"{name} of {corpus.name}, from {sources}, has the checksum {actual}; expected {expected}. "
                f"To use another version, set RNNHUB_DATA_DIR to a directory that contains {corpus.directory_name}/."
            )
