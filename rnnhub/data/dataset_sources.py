"""Splits from the `datasets` library: on the Hub, saved to disk, or in memory."""

import re
from pathlib import Path

from rnnhub.data.formats.files import summarize_error
from rnnhub.data.split_source import DatasetSource, SplitSource
from rnnhub.data.splits import SPLIT_NAMES, abbreviate_names, warn_skipped
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import is_hub_id


def is_hub_data(source: str) -> bool:
    """Return whether `source` is a Hub id. A file suffix indicates a path, whose typos must not cause a request."""
    return is_hub_id(source) and not re.search(r"\.[A-Za-z]+$", source.partition("@")[0])


def load_from_hub(source: str, config: str | None) -> object:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # otherwise each load sends a request, which stalls offline
    repo, _, revision = source.partition("@")
    try:
        return datasets.load_dataset(repo, config, revision=revision or None)
    except Exception as error:  # the Hub, its HTTP client and each file format raise different types
        if "config" in str(error).lower() and isinstance(error, ValueError):
            raise RnnhubError(f"Set data.config for {source}: {' '.join(str(error).split()):.400}") from None
        raise RnnhubError(
            f"No such file or directory: {source!r}, and it cannot be loaded from the Hugging Face Hub: "
            f"{summarize_error(error)}."
        ) from None


def load_from_disk(directory: Path) -> object:
    import datasets

    try:
        return datasets.load_from_disk(directory)
    except (OSError, ValueError, KeyError) as error:
        raise RnnhubError(f"Cannot read the saved data set {directory}: {summarize_error(error)}.") from None


def open_dataset_splits(data: object, name: str) -> dict[str, SplitSource]:
    import datasets

    if isinstance(data, datasets.Dataset | datasets.IterableDataset):
        return {"train": DatasetSource(name, data)}
    if not isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise RnnhubError(
            f"Cannot read data from a {type(data).__name__}. Give a path, a corpus name, a Hub id, a pandas "
            "DataFrame or a datasets.Dataset."
        )
    keys = {SPLIT_NAMES[str(key).lower()]: key for key in data if str(key).lower() in SPLIT_NAMES}
    if not keys and len(data) != 1:
        raise RnnhubError(
            f"No split of {name} is named train, validation or test: it has {abbreviate_names(list(data))}."
        )
    keys = keys or {"train": next(iter(data))}
    warn_skipped(name, [str(key) for key in data if key not in keys.values()], "not train, validation or test")
    return {split: DatasetSource(f"{name} {key}", data[key]) for split, key in keys.items()}
