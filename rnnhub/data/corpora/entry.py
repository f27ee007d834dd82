"""The types of the catalog's entries."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

Preparation = Callable[..., Mapping[str, str | bytes]]  # from each source's directory to each file's content
REPOSITORY_ARCHIVE = "repository.zip"


@dataclasses.dataclass(frozen=True)
class GitHubSource:
    """Files of one commit on GitHub."""

    repository: str
    commit: str
    # Maps each local name to a path in the repository, or in `archive`. None downloads the REPOSITORY_ARCHIVE.
    files: Mapping[str, str] | None
    archive: str | None = None

    @property
    def url(self) -> str:
        return f"https://github.com/{self.repository}/tree/{self.commit}"


@dataclasses.dataclass(frozen=True)
class OpenSlrSource:
    """Archives at OpenSLR that unpack into one directory, LibriSpeech."""

    archives: tuple[str, ...]  # each a resource number and a file name: "12/dev-clean.tar.gz"
    moves: Mapping[str, str] = dataclasses.field(default_factory=dict)  # ordered renames that form the splits

    @property
    def url(self) -> str:
        resources = dict.fromkeys(archive.partition("/")[0] for archive in self.archives)
        return " and ".join(f"https://www.openslr.org/{resource}/" for resource in resources)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Corpus:
    """A public corpus: its provenance and terms, and how to download, prepare and read it."""

    name: str
    title: str
    language: str | tuple[str, ...]
    credit: str
    terms: str
    license: str  # a Hugging Face license id, "other" or "unknown"
    hub_id: str | None = None
    notes: str = ""
    directory: str | None = None  # under RNNHUB_DATA_DIR, if not `name`
    source: "GitHubSource | OpenSlrSource | tuple[Corpus, ...]"
    prepare: Preparation | None = None  # None if the download already contains the splits
    columns: tuple[str, ...] = ()  # of tables without a header
    extras: tuple[str, ...] = ()  # the stems of files that a local copy may have beside the splits
    class_names: Mapping[str, str] | None = None  # for the codes in a table's label column
    evaluate_per_source: bool = False  # whether a card describes and scores each corpus in `source` separately
    tree_classes: Mapping[str, str | None] | None = None  # the class for each node label, for a treebank

    @property
    def directory_name(self) -> str:
        return self.directory or self.name

    @property
    def source_corpora(self) -> tuple["Corpus", ...]:
        return self.source if isinstance(self.source, tuple) else ()

    @property
    def url(self) -> str:
        return " and ".join(corpus.url for corpus in self.source) if isinstance(self.source, tuple) else self.source.url


def derive_corpus(*sources: Corpus, notes: str = "", **fields: Any) -> Corpus:
    """Build the entry of a corpus derived from `sources` of one language, with all of their credits and terms."""
    licenses = {source.license for source in sources}
    return Corpus(
        language=sources[0].language,
        credit="; ".join(source.credit for source in sources),
        terms=" ".join(f"{source.title}: {source.terms}" for source in sources),
        license=licenses.pop() if len(licenses) == 1 else "other",
        notes=" ".join(filter(None, dict.fromkeys([notes, *(source.notes for source in sources)]))),
        source=sources,
        **fields,
    )
