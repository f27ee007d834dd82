"""Tiny synthetic data, tiny models trained on it, and an in-process CLI runner."""

import contextlib
import csv
import functools
import gc
import io
import json
import logging
import random
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import lightning
import numpy as np
import pyarrow.parquet
import soundfile
import torch

import rnnhub
from rnnhub import cli
from rnnhub.models.encoder import EncoderConfig
from rnnhub.tasks import TASKS
from tests.synthetic import numeric
from tests.synthetic.autoencoding import write_autoencoding_data
from tests.synthetic.trees import write_tree_data

TINY_MODEL = {"embedding_size": 16, "hidden_size": 16, "vocab_size": 300, "dropout": 0.0, "embedding_dropout": 0.0}
TINY_SPEECH_MODEL = {"mel_bins": 16, "channels": 8, "num_layers": 2}
TINY_OPTIM = {"lr": 0.03, "warmup_steps": 0}
TINY_SETTINGS = {f"model.{k}": v for k, v in TINY_MODEL.items()} | {f"optim.{k}": v for k, v in TINY_OPTIM.items()}

FILLERS = ["the", "we", "saw", "it", "near", "today", "and", "then", "left", "again", "with", "old", ",", "."]
ENTITIES = {
    "PER": ["Ada", "Bo Lind", "Cyrus", "Dee van Ek", "O'Hara"],
    "LOC": ["Oslo", "New York", "Lima", "U.S.", "Zürich"],
}
CUES = {
    "negative": ["awful", "dull", "broken"],
    "neutral": ["average", "plain", "usual"],
    "positive": ["great", "lovely", "superb"],
}
PHRASES = [{"alte": "old", "rote": "red"}, {"Katze": "cat", "Kuh": "cow"}]
PARTICLES = ["ja", "da", "so", "nun", "mal", "eh"]
ENDINGS = {"we": "too", "Bo": "now"}
PITCHES = {"a": 400, "b": 1100, "c": 2200, " ": 3800, "é": 6500}
SPOKEN_WORDS = ["ab", "ba", "ca", "cb"]
LETTER_SECONDS = 0.09

_TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="rnnhub-tests-")


def make_sentences(rows, seed=0, entities=ENTITIES):
    """Return (words, BIO tags) pairs. The words determine the tags."""
    rng, records = random.Random(seed), []
    for _ in range(rows):
        words, tags = [], []
        for _ in range(rng.randint(1, 3)):
            label = rng.choice(list(entities))
            name, fillers = rng.choice(entities[label]).split(), rng.choices(FILLERS, k=rng.randint(1, 3))
            words += fillers + name
            tags += ["O"] * len(fillers) + [f"B-{label}"] + [f"I-{label}"] * (len(name) - 1)
        records.append(([*words, "."], [*tags, "O"]))
    return records


def make_reviews(rows, seed=0, cues=CUES):
    """Return (text, label) pairs. One cue word in each text determines its label."""
    rng, records = random.Random(seed), []
    for row in range(rows):
        label, words = list(cues)[row % len(cues)], rng.choices(FILLERS, k=rng.randint(2, 7))
        words.insert(rng.randint(0, len(words)), rng.choice(cues[label]))
        records.append((" ".join(words), label))
    return records


def make_verses(rows, seed=0):
    """Return lines of seven words, each short enough to be one subword. The first word determines the sixth."""
    rng, records = random.Random(seed), []
    for _ in range(rows):
        subject, *middle_words = map(
            rng.choice, [list(ENDINGS), ["saw", "met"], ["the"], ["old", "red"], ["cat", "dog"]]
        )
        records.append(" ".join([subject, *middle_words, ENDINGS[subject], "."]))
    return records


def make_translations(rows, seed=0):
    """Return word-for-word (German, English) pairs. Untranslated particles make the sources distinct."""
    rng, records = random.Random(seed), []
    for _ in range(rows):
        german, english = zip(*(rng.choice(list(words.items())) for words in PHRASES), strict=True)
        records.append(
            (
                " ".join(["Die", *german, *rng.choices(PARTICLES, k=rng.randint(1, 4))]),
                " ".join(["The", *english, "ran"]),
            )
        )
    return records


def make_utterances(rows, seed=0, words=SPOKEN_WORDS):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(rows)]


def synthesize_speech(text, seed=0):
    """Return 16 kHz samples with one tone per character, plus low-amplitude noise."""
    times = np.arange(round(16_000 * LETTER_SECONDS)) / 16_000
    tones = np.concatenate([np.zeros(0), *(0.2 * np.sin(2 * np.pi * PITCHES[letter] * times) for letter in text)])
    return (tones + np.random.default_rng(seed).normal(0, 1e-3, len(tones))).astype(np.float32)


def encode_wav(samples, rate=16_000):
    soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")
    return file.getvalue()


def write_speech(path, rows):
    """Write a Parquet file. A row is a transcript or a dict of columns; missing audio is synthesized."""
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    rows = [
        row if "audio" in row else row | {"audio": encode_wav(synthesize_speech(row["text"], i))}
        for i, row in enumerate(rows)
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return path


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


def write_conll(path, tagged):
    blocks = ("".join(f"{word}\t{tag}\n" for word, tag in zip(*sentence, strict=True)) for sentence in tagged)
    path.write_text("\n".join(blocks), "utf-8")
    return path


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
    return path


def edit_json(path, edit):
    edit(values := json.loads(path.read_bytes()))
    path.write_text(json.dumps(values), "utf-8")


def write_tagging_data(directory, rows=120, seed=0):
    return write_conll(directory / f"sentences-{seed}.conll", make_sentences(rows, seed))


def write_classification_data(directory, rows=120, seed=0):
    return write_csv(directory / f"reviews-{seed}.csv", make_reviews(rows, seed))


def write_embedding_data(directory, rows=120, seed=0):
    """Write reviews whose target vectors are scaled one-hot encodings of their labels."""
    vectors = (
        {"text": text, "vector": [2 * (label == name) for name in CUES]} for text, label in make_reviews(rows, seed)
    )
    return write_jsonl(directory / f"vectors-{seed}.jsonl", vectors)


def write_language_modeling_data(directory, rows=120, seed=0):
    return write_lines(directory / f"verses-{seed}.txt", make_verses(rows, seed))


def write_translation_data(directory, rows=120, seed=0):
    return write_csv(directory / f"pairs-{seed}.csv", make_translations(rows, seed), ("source", "target"))


def write_speech_data(directory, rows=120, seed=0):
    return write_speech(directory / f"tones-{seed}.parquet", make_utterances(rows, seed))


# For each task, a function of (directory, rows, seed) that writes a small training file and returns its path.
TASK_DATA = {
    "tagging": write_tagging_data,
    "classification": write_classification_data,
    "embedding": write_embedding_data,
    "language_modeling": write_language_modeling_data,
    "translation": write_translation_data,
    "autoencoding": write_autoencoding_data,
    "speech": write_speech_data,
    "signals": numeric.write_signals_data,
    "forecasting": numeric.write_forecasting_data,
    "trees": write_tree_data,
}
# A window of one line gives a language model as many steps per epoch as the other tasks.
DATA_SETTINGS = {task: {} for task in TASKS} | {"language_modeling": {"window": 8}}
# These augmentations would mask an entire tone, and therefore a character.
DATA_SETTINGS["speech"] = dict.fromkeys(["frequency_masks", "time_masks_per_second", "narrowband_probability"], 0)
DATA_SETTINGS["forecasting"] = numeric.FORECASTING_SETTINGS
MODEL_TYPES = [*TASKS, "ngram"]
LABELING_TASKS = ("tagging", "classification")
TEXT_TASKS = [task for task in TASKS if task not in ("speech", *numeric.NUMERIC_TASKS)]


def filter_settings(task, settings):
    """Drop the text encoder settings that `task` does not support. Keys may have the prefix "model."."""
    unsupported = EncoderConfig.model_fields.keys() - TASKS[task].load_class("Model").config_class.model_fields.keys()
    return {key: value for key, value in settings.items() if key.removeprefix("model.") not in unsupported}


def get_tiny_config(task):
    return filter_settings(task, TINY_MODEL) | {
        "speech": TINY_SPEECH_MODEL,
        "forecasting": numeric.TINY_FORECASTER,
    }.get(task, {})


def get_tiny_settings(task):
    """Return the equivalent of `TINY_SETTINGS` for `task`."""
    return filter_settings(task, TINY_SETTINGS) | {
        f"model.{key}": value for key, value in get_tiny_config(task).items()
    }


def make_inputs(task, texts):
    """Return pipeline inputs for `task`: `texts`, or one recording or numeric input per text."""
    if task in TEXT_TASKS:
        return texts
    if task in numeric.NUMERIC_TASKS:
        return numeric.make_numeric_inputs(task, texts)
    pairs = zip(texts, make_utterances(len(texts), 1), strict=True)
    return [encode_wav(synthesize_speech(words if text.strip() else "")) for text, words in pairs]


def has_converged(report):
    """Return whether `report` on `TASK_DATA` is near the optimum. A verse has 4 bits of entropy in 8 tokens."""
    if "mse" in report:
        return report["mse"] < 0.1
    if "bleu" in report:
        return report["bleu"] > 90
    if "wer" in report:
        return report["wer"] < 0.1
    return report["perplexity"] < 1.15 * 2 ** (4 / 8) if "perplexity" in report else next(iter(report.values())) > 0.9


def make_quiet_trainer(**options):
    """Return a standard Trainer that writes no files and shows no progress bar."""
    disabled = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(**{"accelerator": "cpu"} | disabled | options)


def make_tiny_module(task, **settings):
    return TASKS[task].load_class("Module")(**get_tiny_config(task) | TINY_OPTIM | settings)


def make_data_module(task, source, **settings):
    return TASKS[task].load_class("DataModule")(source, **{"batch_size": 16} | DATA_SETTINGS[task] | settings)


def fit_tiny_module(task, source, epochs=5, data=None, **settings):
    """Return a tiny module trained on `source`, with the data settings in `data`."""
    module = make_tiny_module(task, **settings)
    make_quiet_trainer(max_epochs=epochs).fit(module, make_data_module(task, source, **data or {}))
    return module


@functools.cache
def get_tiny_model_directory(task):
    """Return a trained model directory for any of `MODEL_TYPES`. Tests share it, so modify only a copy."""
    directory = Path(_TEMPORARY_DIRECTORY.name)
    with torch.random.fork_rng(devices=[]):  # a test's random numbers must not depend on the test order
        torch.manual_seed(0)
        if task == "ngram":
            recipe = {"task": "language_modeling", "model": {"ngram": 3, "vocab_size": 300}}
            rnnhub.train(recipe | {"data": {"source": write_language_modeling_data(directory, 200)}}, directory / task)
        else:
            fit_tiny_module(task, TASK_DATA[task](directory, 200, 0)).save_pretrained(directory / task)
    return directory / task


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str


def run_cli(*arguments, stdin=b""):
    """Run the CLI in this process, then restore the process-wide logging and garbage collector state."""
    stdin_stream, out, err = (io.TextIOWrapper(io.BytesIO(content), "utf-8") for content in (stdin, b"", b""))
    logger, status = logging.getLogger("rnnhub"), None
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(
                "sys", argv=["rnnhub", *map(str, arguments)], stdin=stdin_stream, stdout=out, stderr=err
            )
        )
        stack.enter_context(mock.patch.multiple(logger, handlers=[], propagate=True))
        stack.callback(logger.setLevel, logger.level)
        stack.callback(gc.unfreeze)
        try:
            cli.main()
        except SystemExit as exit_error:
            status = exit_error.code or 0
    out.flush()
    err.flush()
    return CommandResult(status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())
