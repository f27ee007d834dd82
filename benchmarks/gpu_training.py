"""Whole training steps on a GPU: rnnhub under a stock Trainer, against a plain PyTorch loop on the same batches.

Run from the repository's root: python -m benchmarks.gpu_training
"""

import itertools
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import torchcrf
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnhub
from benchmarks.language_modeling import DROPOUT, TorchLanguageModel
from rnnhub.data.loading.dataset import Batch
from rnnhub.workflows.trainer import suppress_lightning_output
from tests.helpers import make_quiet_trainer, write_conll

STEP_COUNT, EPOCH_COUNT = 50, 4  # the first epoch compiles kernels and captures graphs; the fastest epoch counts
CONFIGURATIONS = {"default": ("auto", False), "triton": ("triton", False), "triton in CUDA graphs": ("triton", True)}
# Vocabulary size, embedding size, hidden size, layers, batch size, and the maximum length or the window.
TAGGER_SHAPES = [(16_000, 128, 128, 1, 32, 40), (16_000, 256, 256, 2, 128, 60)]
LANGUAGE_MODEL_SHAPES = [(8000, 256, 448, 2, 48, 64), (30_000, 256, 256, 1, 64, 64), (10_000, 512, 1024, 2, 64, 128)]


class PlainTagger(nn.Module):
    def __init__(self, vocab_size: int, embedding_size: int, hidden_size: int, layers: int, tag_count: int) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(vocab_size, embedding_size), nn.Dropout(DROPOUT)
        self.rnn = nn.LSTM(embedding_size, hidden_size, layers, bidirectional=True, dropout=DROPOUT * (layers > 1))
        self.head, self.crf = nn.Linear(2 * hidden_size, tag_count), torchcrf.CRF(tag_count)

    def forward(self, batch: Batch) -> Tensor:
        ids, lengths = batch["ids"].T, batch["ids_lengths"]
        packed = pack_padded_sequence(self.dropout(self.embedding(ids)), lengths, enforce_sorted=False)
        emissions = self.head(self.dropout(pad_packed_sequence(self.rnn(packed)[0])[0])).float()
        return -self.crf(emissions, batch["tags"].T, batch["mask"].T, reduction="mean")


class PlainLanguageModel(TorchLanguageModel):
    state = None

    def forward(self, batch: Batch) -> Tensor:
        logits, state = super().forward(batch["ids"], self.state)
        self.state = tuple(each.detach() for each in state)
        return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())


def read_clock() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def time_plain_loop(model: nn.Module, loader: Any) -> float:
    """Seconds per step. Its batches are on the GPU beforehand, and autocast runs cuDNN in float16."""
    batches = []
    for batch in loader:
        batch["mask"] = torch.arange(batch["ids"].shape[1]) < batch["ids_lengths"][:, None]
        batches.append({name: value if name.endswith("lengths") else value.cuda() for name, value in batch.items()})
    optimizer, times = torch.optim.AdamW(model.cuda().parameters(), fused=True), [read_clock()]
    for _ in range(EPOCH_COUNT):
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        times.append(read_clock())
    return min(np.diff(times)) / len(batches)


def time_trainer(module: Any, data: Any) -> float:
    """Seconds per step, with data loading."""
    times: list[float] = []

    def record_time(*_: object) -> None:
        times.append(read_clock())

    with suppress_lightning_output():
        trainer = make_quiet_trainer(
            accelerator="cuda",
            devices=1,
            precision="bf16-mixed",
            max_epochs=EPOCH_COUNT,
            callbacks=[LambdaCallback(on_train_epoch_start=record_time, on_train_epoch_end=record_time)],
        )
        trainer.fit(module, data)
    return min(np.diff(times)[::2]) / trainer.num_training_batches


def write_tagging_data(path: Path, vocab_size: int, batch_size: int, max_length: int) -> Any:
    generator, words = random.Random(0), itertools.cycle(f"w{index}" for index in range(vocab_size - 1))
    lengths = [generator.randint(5, max_length) for _ in range(STEP_COUNT * batch_size)]
    tags = ["O", "B-PER", "B-ORG", "B-LOC", "B-MISC"]
    write_conll(path, [(list(itertools.islice(words, n)), generator.choices(tags, k=n)) for n in lengths])
    return rnnhub.TaggingDataModule(path, batch_size=batch_size, validation_fraction=0)


def write_language_data(path: Path, vocab_size: int, batch_size: int, window: int) -> Any:
    tokens = np.random.default_rng(0).permutation(STEP_COUNT * batch_size * window - 1) % (vocab_size - 2)
    path.write_text(" ".join(f"w{token}" for token in tokens), "utf-8")
    return rnnhub.LanguageModelingDataModule(path, batch_size=batch_size, window=window, validation_fraction=0)


def measure_steps(directory: Path) -> Iterator[str]:
    tasks: list[tuple[str, Any, Callable, list]] = [
        ("tagger", rnnhub.TaggingModule, write_tagging_data, TAGGER_SHAPES),
        ("language model", rnnhub.LanguageModelingModule, write_language_data, LANGUAGE_MODEL_SHAPES),
    ]
    for name, module_class, write_data, shapes in tasks:
        for vocab_size, *sizes, batch_size, length in shapes:
            path = directory / f"{batch_size}-{vocab_size}.{'conll' if name == 'tagger' else 'txt'}"
            data = write_data(path, vocab_size, batch_size, length)
            settings = dict(zip(["embedding_size", "hidden_size", "num_layers"], sizes, strict=True))
            settings |= {"tokenizer": "word", "vocab_size": vocab_size, "dropout": DROPOUT}
            times = []
            for backend, cuda_graphs in CONFIGURATIONS.values():
                with mock.patch.dict(os.environ, RNNHUB_BACKEND=backend):
                    times.append(time_trainer(module := module_class(cuda_graphs=cuda_graphs, **settings), data))
            model = module.model
            shape = model.tokenizer.size, *sizes
            plain_model = PlainTagger(*shape, len(model.tags)) if name == "tagger" else PlainLanguageModel(*shape)
            plain = time_plain_loop(plain_model, data.create_loader("train", model, training=True))
            case = f"{name}, {shape[0]:,} words, {sizes[2]} x {sizes[1]}, batch {batch_size} x {length}"
            yield f"| {case} | {1e3 * plain:.2f} | " + "".join(f"{plain / each:.1f}x | " for each in times).rstrip()


def main() -> None:
    print(f"| training step | plain loop, ms | {' | '.join(CONFIGURATIONS)} |\n{'| --- ' * (2 + len(CONFIGURATIONS))}|")
    with tempfile.TemporaryDirectory() as directory:
        for row in measure_steps(Path(directory)):
            print(row, flush=True)


if __name__ == "__main__":
    main()
