"""A DataModule whose test split may be unlabeled, as in a competition's data."""

import abc
import functools
from collections.abc import Iterator
from typing import Any

from rnnhub.data.columns import warn_once
from rnnhub.data.unlabeled import is_unlabeled
from rnnhub.training.datamodule import TaskDataModule


class OptionalTestDataModule(TaskDataModule):
    @abc.abstractmethod
    def iter_label_flags(self, source: Any) -> Iterator[bool]:
        """Yield whether each record of `source` is labeled, or raise an `UnlabelledError`."""

    @property
    def splits(self) -> list[str]:
        """Exclude an unlabeled test split, unless it is the only split."""
        splits = super().splits
        if "test" in splits[1:] and self._is_test_unlabeled:
            warn_once(f"Skipping the test split, {self.sources['test'].name}: it has no labels to score.")
            splits.remove("test")
        return splits

    @functools.cached_property
    def _is_test_unlabeled(self) -> bool:
        return is_unlabeled(lambda: self.iter_label_flags(self.sources["test"]))
