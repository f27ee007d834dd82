"""A language model's training and generation: rnnhub against a plain PyTorch loop on the same model.

Run from the repository's root: python -m benchmarks.language_modeling [--quick]
"""

import functools
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor, nn

import rnnhub
from benchmarks.timing import describe_machine, measure_min_times, summarize_ratios
from rnnhub.workflows.identity import RunIdentity
from rnnhub.workflows.plan import build_plan
from rnnhub.workflows.runs import RunDirectory
from rnnhub.workflows.trainer import build_trainer, suppress_lightning_output

# Vocabulary size, embedding size, hidden size, layers, batch, window.
SHAPES = [
    (10_000, 400, 400, 2, 32, 48),
    (8000, 256, 448, 2, 20, 35),
    (30_000, 256, 256, 1, 64, 64),
    (70, 64, 384, 2, 32, 96),
]
STEPS, WARMUP_STEPS, DROPOUT = 24, 4, 0.3
NEW_TOKENS = 100


class TorchLanguageModel(nn.Module):
    """As PyTorch's word_language_model example, with tied weights."""

    def __init__(self, vocab_size: int, size: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.embedding, self.drop = nn.Embedding(vocab_size, size), nn.Dropout(DROPOUT)
        self.rnn = nn.LSTM(size, hidden, layers, batch_first=True, dropout=DROPOUT * (layers > 1))
        self.projection = nn.Identity() if size == hidden else nn.Linear(hidden, size)
        self.head = nn.Linear(size, vocab_size)
        self.head.weight = nn.init.normal_(self.embedding.weight, std=size**-0.5)

    def forward(self, ids: Tensor, state: tuple | None) -> tuple[Tensor, tuple]:
        output, state = self.rnn(self.drop(self.embedding(ids)), state)
        return self.head(self.projection(self.drop(output))), state


def time_torch_training(shape: tuple[int, ...], dtype: torch.dtype) -> float:
    """Return the median step time in seconds."""
    model, (vocab_size, *_, batch, window), state, times = TorchLanguageModel(*shape[:4]), shape, None, []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for ids in torch.randint(vocab_size, (STEPS, batch, window + 1)):
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            logits, state = model(ids[:, :-1], state)
            loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        state = tuple(each.detach() for each in state)
        times.append(time.perf_counter())
    return statistics.median(np.diff(times[WARMUP_STEPS:]))


def time_rnnhub_training(shape: tuple[int, ...], overrides: dict[str, str] | None = None) -> float:
    """Return the median step time under the Trainer of `rnnhub train`, with its data loading and callbacks."""
    vocab_size, size, hidden, layers, batch, window = shape
    with tempfile.TemporaryDirectory() as name, suppress_lightning_output():
        directory, times = Path(name), []
        text = np.random.default_rng(0).permutation(max(3 * vocab_size, (STEPS + 2) * batch * window)) % (
            vocab_size - 2
        )
        (directory / "text.txt").write_text(" ".join(f"w{word}" for word in text))
        (directory / "recipe.yaml").write_text(
            "task: language_modeling\n"
            f"model: {{tokenizer: word, vocab_size: {vocab_size}, embedding_size: {size}, "
            f"hidden_size: {hidden}, "
            f"num_layers: {layers}, dropout: {DROPOUT}}}\n"
            f"data: {{source: {directory / 'text.txt'}, batch_size: {batch}, window: {window}, "
            "validation_fraction: 0}\n"
            f"trainer: {{accelerator: cpu, max_steps: {STEPS}, enable_progress_bar: false}}"
        )
        plan = build_plan(directory / "recipe.yaml", overrides)
        plan.module.build_model(plan.data)
        trainer = build_trainer(plan, run := RunDirectory(directory / "run", RunIdentity(), overwrite=False), [])
        trainer.callbacks.append(LambdaCallback(on_train_batch_end=lambda *_: times.append(time.perf_counter())))
        with run.acquire_lock():
            trainer.fit(plan.module, plan.data)
    assert plan.module.model.tokenizer.size == vocab_size
    return statistics.median(np.diff(times[WARMUP_STEPS:]))


def convert_to_torch(model: nn.Module) -> TorchLanguageModel:
    config = model.config
    torch_model = TorchLanguageModel(model.tokenizer.size, config.embedding_size, config.hidden_size, config.num_layers)
    torch_model.rnn.load_state_dict(model.encoder.backbone.state_dict())
    torch_model.projection.load_state_dict(model.projection.state_dict())
    torch_model.head.load_state_dict({"weight": model.encoder.embedding.weight, "bias": model.bias})
    return torch_model.eval()


@torch.inference_mode()
def generate_with_torch(model: TorchLanguageModel, ids: Tensor, temperature: float = 1.0, top_p: float = 1.0) -> Tensor:
    """Generate token IDs. Tokenization and detokenization are excluded from this peer's time."""
    state, generated = None, []
    for _ in range(NEW_TOKENS):
        logits, state = model(ids, state)
        if not temperature:
            ids = logits[:, -1].argmax(1, keepdim=True)
        elif top_p == 1:
            ids = torch.multinomial((logits[:, -1] / temperature).softmax(1), 1)
        else:
            probabilities, order = (logits[:, -1] / temperature).softmax(1).sort(descending=True)
            ids = order.gather(
                1, torch.multinomial(probabilities * (probabilities.cumsum(1) - probabilities < top_p), 1)
            )
        generated.append(ids)
    return torch.cat(generated, 1)


def benchmark_training() -> None:
    print(
        "| words, embedding, hidden, layers, batch, window | plain float32, tokens a second | plain bfloat16 | ", end=""
    )
    print("rnnhub float32 | rnnhub by default |\n" + "| --- " * 5 + "|")
    for shape in SHAPES[: 1 if "--quick" in sys.argv else None]:
        plain, *others = (
            time_torch_training(shape, torch.float32),
            time_torch_training(shape, torch.bfloat16),
            time_rnnhub_training(shape, {"trainer.precision": "32-true"}),
            time_rnnhub_training(shape),
        )
        ratios = " | ".join(f"{plain / other:.1f}x" for other in others)
        print(f"| {', '.join(map(str, shape))} | {shape[4] * shape[5] / plain:,.0f} | {ratios} |", flush=True)


def benchmark_generation() -> None:
    print("| model | batch | choice | plain, ms a step | rnnhub | ratio |\n" + "| --- " * 6 + "|")
    ratios, choices = [], {"sampled": {}, "top-p 0.9": {"top_p": 0.9}, "greedy": {"temperature": 0}}
    for entry in rnnhub.list_models(task="language_modeling"):
        pipeline = rnnhub.pipeline(entry.name)
        torch_model, tokenizer, prompt = (
            convert_to_torch(pipeline.model),
            pipeline.model.tokenizer,
            pipeline.model.about.example,
        )
        ids = torch.tensor([[tokenizer.newline, *tokenizer.encode_batch([prompt])[0]]])
        expected = pipeline.model(ids, torch.tensor([ids.shape[1]]))[0]
        torch.testing.assert_close(torch_model(ids, None)[0], expected, rtol=1e-3, atol=1e-3)
        for batch, (choice, options) in itertools.product((1, 8, 64), choices.items()):
            plain = functools.partial(generate_with_torch, torch_model, ids.expand(batch, -1), **options)
            generate = functools.partial(pipeline, [prompt] * batch, max_new_tokens=NEW_TOKENS, **options)
            times = measure_min_times({"plain": plain, "ours": generate})
            ratios.append(times["plain"] / times["ours"])
            row = " | ".join(f"{1e3 * each / NEW_TOKENS:.2f}" for each in times.values())
            print(f"| {entry.name} | {batch} | {choice} | {row} | {ratios[-1]:.1f} |", flush=True)
    print(f"\ngeneration: {summarize_ratios(ratios)}")


if __name__ == "__main__":
    torch.manual_seed(0)
    print(describe_machine(), "\n")
    benchmark_training()
    print()
    benchmark_generation()
