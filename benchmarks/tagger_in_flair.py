"""Flair's side of `tagger.py`, at the best of several settings: python -m benchmarks.tagger_in_flair JOB RESULT"""

import functools
import itertools
import json
import logging
import random
import re
import sys
import time
from pathlib import Path
from typing import Any

import flair
import torch
from flair.data import Corpus, Dictionary, Sentence
from flair.datasets import ColumnDataset
from flair.embeddings import OneHotEmbeddings
from flair.models import SequenceTagger
from flair.samplers import FlairSampler
from flair.tokenization import SegtokTokenizer, Tokenizer
from flair.trainers import ModelTrainer

from benchmarks.timing import measure_min_times

PREDICTION_BATCHES = (32, 128, 512)


class RnnhubTokenizer(Tokenizer):
    """Splits English text into the same words as rnnhub."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"[^\W_]+|\S", text)


class LengthGroupedSampler(FlairSampler):
    """Flair's loops run to a batch's longest sentence, so it gains from batches like rnnhub's."""

    def __init__(self, batch: int) -> None:
        self.batch = batch

    def __iter__(self) -> Any:
        order = sorted(range(len(self)), key=lambda index: len(self.data_source[index]))
        *full, last = (order[start : start + self.batch] for start in range(0, len(order), self.batch))
        random.shuffle(full)
        return itertools.chain(*full, last)


def build_dictionary(items: list[str], add_unk: bool) -> Dictionary:
    dictionary = Dictionary(add_unk)
    for item in items:
        dictionary.add_item(item)
    return dictionary


def build_tagger(job: dict[str, Any]) -> SequenceTagger:
    config = job["config"]
    return SequenceTagger(
        OneHotEmbeddings(build_dictionary(job["words"][1:], add_unk=True), embedding_length=config["embedding_size"]),
        build_dictionary(job["tags"], add_unk=False),
        "ner",
        hidden_size=config["hidden_size"],
        reproject_embeddings=False,
        word_dropout=config["embedding_dropout"],
        locked_dropout=config["dropout"],
    )


def time_epoch(job: dict[str, Any], sentences: list[Sentence], use_amp: bool, by_length: bool = True) -> float:
    trainer = ModelTrainer(build_tagger(job), Corpus(sentences, sample_missing_splits=False))
    start = time.perf_counter()
    trainer.train_custom(
        Path(job["corpus"]).parent / "flair",
        learning_rate=3e-3,
        mini_batch_size=job["batch"],
        max_epochs=1,
        optimizer=torch.optim.AdamW,
        fused=True,
        sampler=LengthGroupedSampler(job["batch"]) if by_length else None,
        use_amp=use_amp,
        embeddings_storage_mode="none",
        save_final_model=False,
        use_final_model_for_eval=True,  # or it would save the best one
        create_file_logs=False,
        create_loss_file=False,
    )
    return time.perf_counter() - start


def predict_entities(tagger: SequenceTagger, texts: list[str], tokenizer: Tokenizer, batch: int) -> list[list[tuple]]:
    sentences = [Sentence(text, use_tokenizer=tokenizer) for text in texts]
    tagger.predict(sentences, mini_batch_size=batch)
    return [[(span.start_position, span.end_position, span.tag) for span in s.get_spans("ner")] for s in sentences]


def measure_flair(job: dict[str, Any]) -> dict[str, Any]:
    train = list(ColumnDataset(job["corpus"], {0: "text", 1: "ner"}, in_memory=True))
    trials = {amp: functools.partial(time_epoch, job, train[: len(train) // 32], amp) for amp in (False, True)}
    trial_times = measure_min_times(trials, seconds=0, rounds=2)
    epoch = functools.partial(time_epoch, job, train, min(trial_times, key=trial_times.get))
    epochs = {"with its own batches": epoch(by_length=False), "given a sampler by length": epoch()}
    del train, trials, epoch  # or the garbage collector would walk them while Flair tags

    tagger, tokenizers = build_tagger(job).eval(), (RnnhubTokenizer(), SegtokTokenizer())
    tagger.load_state_dict(job["weights"])
    tag = functools.partial(predict_entities, tagger)
    settings = itertools.product(tokenizers, PREDICTION_BATCHES)
    batch_times = measure_min_times(
        {f"{t.name} {n}": functools.partial(tag, job["raw"], t, n) for t, n in settings}, 0, 2
    )

    def tag_individually(tokenizer: Tokenizer, threads: int) -> None:
        torch.set_num_threads(threads)
        for text in job["singles"]:
            tag([text], tokenizer, 1)

    configurations = itertools.product(tokenizers, sorted({1, job["threads"]}))
    single_times = measure_min_times(
        {f"{t.name} on {n}": functools.partial(tag_individually, t, n) for t, n in configurations}
    )
    print("Flair's seconds. Trials by use_amp:", trial_times, "All:", batch_times, "Each:", single_times)
    entities = tag(job["raw"], RnnhubTokenizer(), 128)
    return {
        "epochs": epochs,
        "all": min(batch_times.values()),
        "each": min(single_times.values()),
        "entities": entities,
    }


def main() -> None:
    job = torch.load(sys.argv[1])
    flair.device = torch.device("cpu")
    flair.set_seed(0)
    logging.getLogger("flair").setLevel(logging.WARNING)
    torch.set_num_threads(job["threads"])
    Path(sys.argv[2]).write_text(json.dumps(measure_flair(job)), "utf-8")


if __name__ == "__main__":
    main()
