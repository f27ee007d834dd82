"""The transfer text: the passages that the teacher labels and the student trains on."""

import collections
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from rnnhub.text.schemes import Span
from rnnhub.training.distillation.cache import TeacherCache, TeacherOutput
from rnnhub.training.distillation.passages import HeldOutIndex, PassageAugmenter, find_nearest_words, split_passages
from rnnhub.training.distillation.settings import DistillSettings
from rnnhub.training.distillation.text_store import TextStore, shuffle_texts, take_characters

TARGET_CHARACTERS, MAX_COPIES = 2_500_000, 20  # determine the default of `distill.copies`
SAMPLE_CHARACTERS = 40_000  # on which the hints' projection is fitted


class TransferText:
    """The passages of each source, on disk. A change to their content or order invalidates the teacher's cache.

    Args:
        sources: the texts of the data's training split, followed by those of each of `distill.texts`.
    """

    def __init__(
        self, sources: Sequence[Iterable[str]], held_out: HeldOutIndex, settings: DistillSettings, seed: int
    ) -> None:
        self.held_out, self.seed = held_out, seed
        if settings.sentences:
            sources = [itertools.chain.from_iterable(map(split_passages, texts)) for texts in sources]
        stores = [shuffle_texts(texts, seed) for texts in sources]
        self.copies = _compute_copies([sum(map(len, store)) for store in stores], settings)
        self.originals = []
        for store, copies in zip(stores, self.copies, strict=True):
            passages: Iterable[str] = itertools.islice(store, math.ceil(copies * len(store)))
            if not settings.sentences:  # otherwise a greeting that every text has would exclude them all
                passages = map(held_out.remove_matches, passages)
            self.originals.append(TextStore(passage for passage in passages if passage not in held_out))

    def __iter__(self) -> Iterator[str]:
        """Iterate over the original passages, source by source."""
        return itertools.chain.from_iterable(self.originals)

    def sample_passages(self) -> list[str]:
        """Return an equal number of characters from each source, as the sample of a `TeacherCache`."""
        character_count = SAMPLE_CHARACTERS / len(self.originals)
        return [text for store in self.originals for text in take_characters(store, character_count)]

    def build_augmentations(
        self, cache: TeacherCache, find_entities: Callable[[TeacherOutput], Sequence[Span]]
    ) -> list[TextStore]:
        """Return each source's augmented passages. An entity may be replaced by any other that has its label."""
        if max(self.copies) <= 1:
            return []
        entities = collections.defaultdict[str, dict[str, None]](dict)  # each label's ordered set of names

        def serialize_passages(store: TextStore) -> Iterator[str]:
            for text, output in zip(store, cache.iter_outputs([store], "the text"), strict=True):
                spans = find_entities(output)
                for start, end, label in spans:
                    entities[label].setdefault(text[start:end])
                yield json.dumps([text, spans])

        annotated_stores = [TextStore(serialize_passages(store)) for store in self.originals]
        tokenizer, embeddings = cache.teacher.get_token_embeddings()
        neighbors = find_nearest_words(tokenizer, torch.from_numpy(embeddings))
        entity_names, augmentations = {label: list(names) for label, names in entities.items()}, []
        for store, copies in zip(annotated_stores, self.copies, strict=True):
            augmenter = PassageAugmenter(neighbors, entity_names, str(self.seed))
            passes = itertools.chain.from_iterable(itertools.repeat(store))  # itertools.cycle would buffer the store
            records = map(json.loads, itertools.islice(passes, max(0, round((copies - 1) * len(store)))))
            variants = itertools.starmap(augmenter.augment_passage, records)
            augmentations.append(TextStore(filter(self._is_new, variants)))
        return augmentations

    def _is_new(self, text: str) -> bool:
        return all(text not in store for store in self.originals) and text not in self.held_out


def _compute_copies(character_counts: list[int], settings: DistillSettings) -> list[float]:
    """Return each source's number of copies. Below 1 it is the fraction to use; the excess over 1 is augmented."""
    (data_count, *extra_counts), extra_copies = character_counts, list(settings.texts.values())
    remaining = TARGET_CHARACTERS - sum(copies * n for copies, n in zip(extra_copies, extra_counts, strict=True))
    return [settings.copies or min(MAX_COPIES, max(1, round(remaining / max(1, data_count)))), *extra_copies]
