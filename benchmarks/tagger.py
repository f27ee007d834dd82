"""The same BiLSTM-CRF in rnnhub and in Flair: an epoch of CoNLL-2003, and tagging raw text.

Flair's side is `tagger_in_flair.py`, which runs in an environment of its own.
"""

import functools
import itertools
import json
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import Tensor

import rnnhub
from benchmarks.corpora import iter_texts, load_sentences, write_conll
from benchmarks.environments import get_environment
from benchmarks.report import Row
from benchmarks.timing import measure_min_times
from rnnhub.kernels.cpu.gemm import quantization
from rnnhub.kernels.dispatch import is_cpu_bfloat16_supported
from rnnhub.text.schemes import get_allowed_transitions
from rnnhub.workflows.trainer import suppress_lightning_output

VERSION = "0.15.1"
PEER = f"Flair {VERSION}"
# Flair imports any `datasets` in sight, and ours needs a later Hub client than it allows.
REQUIREMENTS = (f"flair=={VERSION}", "datasets<5")
MODEL = {"tokenizer": "word", "embedding_size": 128, "cell": "lstm", "hidden_size": 256, "num_layers": 1, "crf": True}
BATCH_SIZE = 32
FORBIDDEN = -10_000.0  # Flair's score for a forbidden transition


def fit_tagger(path: Path, precision: str, **limits: Any) -> tuple[Any, float]:
    """Return a fitted module and its epoch time in seconds. As for Flair, reading the corpus is not timed."""
    torch.manual_seed(0)
    module = rnnhub.TaggingModule(**MODEL)
    data = rnnhub.TaggingDataModule(path, batch_size=BATCH_SIZE, validation_fraction=0)
    module.build_model(data)
    data.get_dataset("train", module.model)
    with suppress_lightning_output():
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            precision=precision,
            enable_checkpointing=False,
            default_root_dir=path.parent,
            **limits,
        )
        start = time.perf_counter()
        trainer.fit(module, data)
    return module, time.perf_counter() - start


@torch.no_grad()
def convert_weights_to_flair(model: Any) -> dict[str, Tensor]:
    """Flair has two more tags, for the start and the end, and indexes its transitions by [to, from]."""
    allowed_starts, allowed_transitions, allowed_ends = map(torch.tensor, get_allowed_transitions(model.tags))
    transitions = torch.full((len(model.tags) + 2,) * 2, FORBIDDEN)
    transitions[:-2, :-2] = model.crf.transitions.where(allowed_transitions, FORBIDDEN).T
    transitions[:-2, -2] = model.crf.start_transitions.where(allowed_starts, FORBIDDEN)
    transitions[-1, :-2] = model.crf.end_transitions.where(allowed_ends, FORBIDDEN)
    return {
        "embeddings.embedding_layer.weight": model.encoder.embedding.weight,
        **model.encoder.backbone.state_dict(prefix="rnn."),
        **{f"linear.{name}": torch.cat([p, torch.zeros_like(p[:2])]) for name, p in model.head.named_parameters()},
        "crf.transitions": transitions,
    }


def measure_tagger(quick: bool, directory: Path) -> Iterator[Row]:
    python = get_environment(*REQUIREMENTS).python
    corpus = write_conll(directory / "train.conll", load_sentences("conll2003", count=256 if quick else None))
    raw_texts = list(iter_texts(load_sentences("conll2003", "validation", 20 if quick else 1_500)))
    singles = raw_texts[: len(raw_texts) // 10]

    epochs = {}
    for precision in ["bf16-mixed"] * is_cpu_bfloat16_supported() + ["32-true"]:
        fit_tagger(corpus, precision, limit_train_batches=2)  # compiles the kernels
        module, epochs[precision] = fit_tagger(corpus, precision)
    model, workloads = module.model, {}
    for precision in ["float32"] + ["int8"] * quantization.IS_SUPPORTED:
        tag = rnnhub.pipeline(model, precision=precision)
        workloads[precision, "all"] = functools.partial(tag, raw_texts)
        workloads[precision, "each"] = lambda tag=tag: [*map(tag, singles)]
    entities = {precision: _extract_spans(workloads[precision, "all"]()) for precision, _ in workloads}
    rnnhub_times = measure_min_times(workloads)

    job = {
        "corpus": str(corpus),
        "batch": BATCH_SIZE,
        "raw": raw_texts,
        "singles": singles,
        "threads": torch.get_num_threads(),
    }
    job |= {"config": model.config.model_dump(), "words": model.tokenizer.tokens, "tags": model.tags}
    torch.save(job | {"weights": convert_weights_to_flair(model)}, directory / "job.pt")
    subprocess.run(
        [python, "-m", "benchmarks.tagger_in_flair", directory / "job.pt", directory / "flair.json"], check=True
    )
    flair_results = json.loads((directory / "flair.json").read_bytes())
    for precision, spans in entities.items():
        match_count = sum(a == b for a, b in zip(spans, flair_results["entities"], strict=True))
        print(
            f"{precision}: {match_count} of {len(raw_texts)} sentences match Flair; entities: {sum(map(len, spans))}."
        )
        assert match_count >= 0.99 * len(raw_texts)  # rounding may break a tie
        assert quick or sum(map(bool, spans)) > len(raw_texts) / 2  # two taggers that find nothing would agree too

    for (batches, slow), (precision, fast) in itertools.product(
        flair_results["epochs"].items(), reversed(epochs.items())
    ):
        work = f"a CoNLL-2003 epoch, {'float32' if precision == '32-true' else 'bfloat16'}"
        yield Row(work, f"{PEER}, {batches}", slow / fast, 7, f"{fast:.1f} s against {slow:.1f}")
    for precision in entities:
        slow, fast = flair_results["all"], rnnhub_times[precision, "all"]
        detail = f"{len(raw_texts) / fast:,.0f} sentences a second against {len(raw_texts) / slow:,.0f}"
        yield Row(f"tagging raw text, {precision}", PEER, slow / fast, 8, detail)
        slow, fast = (
            1e3 * seconds / len(singles) for seconds in (flair_results["each"], rnnhub_times[precision, "each"])
        )
        yield Row(f"tagging one sentence, {precision}", PEER, slow / fast, 4, f"{fast:.2f} ms against {slow:.2f}")


def _extract_spans(results: list[list[dict[str, Any]]]) -> list[list[list]]:
    return [[[each["start"], each["end"], each["entity_group"]] for each in spans] for spans in results]
