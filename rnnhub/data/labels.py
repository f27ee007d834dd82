"""Label variants: "Positive", "positive" and "positive." are the same label."""

import collections
from collections.abc import Iterable, Mapping

from rnnhub.data.columns import normalize_label, warn_once
from rnnhub.utils.errors import RnnhubError

MAX_LABELS = 4096
NO_LABEL = -1  # the label id of something that has no true label, or no predicted one


def merge_label_variants(counts: Mapping[str, int]) -> dict[str, int]:
    """Return each label's total count under its most frequent spelling, sorted by label."""
    spellings: dict[str, str] = {}
    merged: collections.Counter[str] = collections.Counter()
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        merged[spellings.setdefault(normalize_label(label), label)] += counts[label]
    return dict(sorted(merged.items()))


def check_label_count(count: int, source_name: str) -> None:
    if count > MAX_LABELS:
        raise RnnhubError(
            f"{source_name} has more than {MAX_LABELS:,} different labels. Is the right column being read? "
            "Each value is a class: float labels are not regression targets."
        )


class LabelIndex:
    """The ids of the model's labels, followed by any others in the data, which can only count as errors."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.labels = list(labels)
        self._ids = {label: label_id for label_id, label in enumerate(self.labels)}
        self._normalized_ids = {normalize_label(label): label_id for label, label_id in self._ids.items()}

    def __getitem__(self, label: str) -> int:
        if label not in self._ids:
            self._ids[label] = label_id = self._normalized_ids.setdefault(normalize_label(label), len(self.labels))
            if label_id == len(self.labels):
                self.labels.append(label)
            elif label.casefold() != self.labels[label_id].casefold():
                warn_once(f"Reading the label {label!r:.40} as {self.labels[label_id]!r:.40}.")
        return self._ids[label]
