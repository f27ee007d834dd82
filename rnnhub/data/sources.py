"""Resolution of a data source to its training, validation and test splits."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rnnhub.data.corpora import CORPORA, Corpus, locate
from rnnhub.data.data_frame_source import DataFrameSource
from rnnhub.data.dataset_sources import is_hub_data, load_from_disk, load_from_hub, open_dataset_splits
from rnnhub.data.directory_layout import find_directory_splits, open_files
from rnnhub.data.formats.data_frame import is_data_frame
from rnnhub.data.readers.trees import open_sentiment_splits
from rnnhub.data.split_source import CodedLabelFileSource, FileSource, HeaderlessFileSource, SplitSource
from rnnhub.data.splits import SPLIT_NAMES, is_split_mapping
from rnnhub.utils.errors import RnnhubError, make_unknown_name_error
from rnnhub.utils.paths import expand_user_path
from rnnhub.utils.resources import get_bundled_directory

SAMPLES = {
    "sample-tickets": "tickets.csv",
    "sample-orders": "orders.jsonl",
    "sample-opinions": "opinions.txt",
    "sample-names": "names.txt",
}

Layout = Callable[[Path, str], dict[str, SplitSource]]  # maps a directory and its display name to its splits


def open_splits(source: Any, *, config: str | None = None, layout: Layout | None = None) -> dict[str, SplitSource]:
    """Resolve `source` to its splits.

    Args:
        source: A file, a directory, a built-in corpus, a bundled sample, a Hub data set, a `datasets` object, a pandas
            data frame, or a mapping from split names to any of these.
        config: The configuration of a Hub data set.
        layout: The function that finds the splits of a directory with data other than text.

    Returns:
        The sources by "train", "validation" and "test". Data without splits is "train".
    """
    if isinstance(source, SplitSource):
        return {"train": source}
    if isinstance(source, str) and is_hub_data(source):
        return open_dataset_splits(load_from_hub(source, config), source)
    if is_split_mapping(source):
        return _open_split_mapping(source, config, layout)
    if config is not None:
        raise RnnhubError(f"data.config={config} applies only to a data set on the Hugging Face Hub.")
    if isinstance(source, str) and source in CORPORA:
        return layout(locate(source), source) if layout else _open_corpus(CORPORA[source])
    if isinstance(source, str) and source in SAMPLES:
        return {"train": FileSource(f"{source} (model-written)", (get_bundled_directory("samples") / SAMPLES[source],))}
    if isinstance(source, str | os.PathLike):
        return _open_path(source, layout or find_directory_splits)
    if is_data_frame(source):
        return {"train": DataFrameSource("data frame", source)}
    return open_dataset_splits(source, "data set")


def _open_corpus(corpus: Corpus) -> dict[str, SplitSource]:
    splits = find_directory_splits(locate(corpus.name), corpus.name, corpus.extras)
    for split, source in splits.items():
        if corpus.columns and isinstance(source, FileSource):
            splits[split] = HeaderlessFileSource(source.name, source.paths, corpus.columns)
        elif corpus.class_names and isinstance(source, FileSource):
            splits[split] = CodedLabelFileSource(source.name, source.paths, corpus.class_names)
    return open_sentiment_splits(splits, corpus.tree_classes) if corpus.tree_classes else splits


def _open_split_mapping(
    sources: Mapping[Any, Any], config: str | None, layout: Layout | None
) -> dict[str, SplitSource]:
    splits = {}
    for key, source in sources.items():
        if (split := SPLIT_NAMES.get(str(key).lower())) is None:
            raise make_unknown_name_error("split", key, set(SPLIT_NAMES.values()))
        if split in splits:
            raise RnnhubError(f"The {split} split is given twice, the second time as {key!r}.")
        if source is not None:
            available = open_splits(source, config=config, layout=layout)
            if split not in available and len(available) > 1:
                raise RnnhubError(f"{source!s:.80} has no {split} split, only {' and '.join(available)}.")
            splits[split] = available.get(split) or next(iter(available.values()))
    if not splits:
        raise RnnhubError("No data is given for any split.")
    return splits


def _open_path(source: str | os.PathLike[str], layout: Layout) -> dict[str, SplitSource]:
    path = Path(os.path.abspath(expand_user_path(source)))  # noqa: PTH100 (a symlink's own suffix gives the format)
    if not str(source) or not path.exists():
        names = ", ".join([*CORPORA, *SAMPLES])
        corpora = f" The built-in corpora are {names}." if re.fullmatch(r"[\w-]*", str(source)) else ""
        raise RnnhubError(f"No such file or directory: {str(source)!r}.{corpora}")
    if path.is_dir():
        if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
            return open_dataset_splits(load_from_disk(path), path.name)
        return layout(path, path.name)
    if not path.is_file():
        raise RnnhubError(f"{source} is a pipe or a device, but data is read more than once. Save it to a file.")
    if match := re.fullmatch(r"(.*)seq\.(?:in|out)(.*)", path.name):  # one parallel file selects the whole set
        siblings = [path.with_name(match[1] + role + match[2]) for role in ("seq.in", "seq.out", "label")]
        return {"train": open_files([sibling for sibling in siblings if sibling.exists()], path.name)}
    return {"train": FileSource(path.name, (path,))}
