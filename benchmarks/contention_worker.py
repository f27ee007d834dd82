"""One process of benchmarks/contention.py. It uses only documented interfaces, so it runs against any checkout.

Each line of standard input is "WORKLOAD SECONDS". The reply is a line with the workload's calls per second.
"""

import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch  # before rnnhub, so that the OpenMP runtime has already read its environment

import rnnhub

LIST_LENGTH = 64


def build_training_step() -> Callable[[], None]:
    """One update of a BiLSTM-CRF tagger on a ragged batch of 32 sequences."""
    tokens, tags, lengths = torch.randint(8000, (32, 30)), torch.randint(17, (32, 30)), torch.randint(5, 31, (32,))
    embedding, dropout, output = torch.nn.Embedding(8000, 128), torch.nn.Dropout(0.3), torch.nn.Linear(256, 17)
    encoder, crf = rnnhub.nn.Recurrent("lstm", 128, 128, bidirectional=True), rnnhub.nn.CRF(17)
    parameters = list(torch.nn.ModuleList([embedding, encoder, output, crf]).parameters())
    optimizer = torch.optim.AdamW(parameters, lr=1e-5, fused=True)

    def run_step() -> None:
        hidden_states, _ = encoder(dropout(embedding(tokens)), lengths=lengths)
        optimizer.zero_grad()
        crf(output(dropout(hidden_states)), tags, lengths=lengths).mean().backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return run_step


def build_workloads(texts: list[str]) -> dict[str, Callable[[], object]]:
    tagger, generator = rnnhub.pipeline("ner-en"), rnnhub.pipeline("lm-en")
    sentences = itertools.cycle(texts)
    return {
        "sentence": lambda: tagger(next(sentences)),
        "list": lambda: tagger(texts[:LIST_LENGTH]),
        "generation": lambda: generator("The city is", max_new_tokens=20, do_sample=False),
        "training": build_training_step(),
    }


def measure_rate(run: Callable[[], object], seconds: float) -> float:
    start = time.perf_counter()
    call_count = 0
    while not call_count or time.perf_counter() - start < seconds:
        run()
        call_count += 1
    return call_count / (time.perf_counter() - start)


def main() -> None:
    torch.manual_seed(0)
    workloads = build_workloads(Path(sys.argv[1]).read_text("utf-8").splitlines())
    for name, seconds in map(str.split, sys.stdin):
        print(measure_rate(workloads[name], float(seconds)), flush=True)


if __name__ == "__main__":
    main()
