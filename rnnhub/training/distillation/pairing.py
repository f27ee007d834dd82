"""Batches that combine teacher-labeled examples with gold-labeled ones."""

import dataclasses
import itertools
from collections.abc import Iterator

from rnnhub.data.loading.batching import ShardedLoader
from rnnhub.data.loading.dataset import Batch

_GOLD_PREFIX = "gold:"  # of the gold examples' column names


@dataclasses.dataclass
class PairedLoader(ShardedLoader):
    """A loader that adds the next batch of `gold` to each of its batches, cycling through the epochs of `gold`."""

    gold: ShardedLoader = dataclasses.field(kw_only=True)

    def __iter__(self) -> Iterator[Batch]:
        epoch, batch_index = self.get_position()
        gold_epoch, gold_index = divmod(epoch * len(self) + batch_index, len(self.gold))
        positions = zip(itertools.count(gold_epoch), itertools.chain([gold_index], itertools.repeat(0)))
        loaders = itertools.starmap(self._seek_gold_loader, positions)
        for batch, gold in zip(super().__iter__(), itertools.chain.from_iterable(loaders), strict=False):
            yield batch | {_GOLD_PREFIX + name: column for name, column in gold.items()}

    def _seek_gold_loader(self, epoch: int, batch_index: int) -> ShardedLoader:
        return dataclasses.replace(self.gold, get_position=lambda: (epoch, batch_index))


def get_gold_batch(batch: Batch) -> Batch:
    """Return the gold columns of a `PairedLoader`'s batch, or an empty dict for another loader's."""
    return {name.removeprefix(_GOLD_PREFIX): column for name, column in batch.items() if name.startswith(_GOLD_PREFIX)}
