"""The CRF on ragged batches in float32, loss with gradients and decoding: rnnhub against pytorch-crf.

Run from the repository's root: python -m benchmarks.crf [--quick]
"""

import itertools
import sys

import torch
import torchcrf

from benchmarks.timing import describe_machine, measure_min_times, summarize_ratios
from rnnhub.nn import CRF

TYPICAL_SHAPES = [(9, 32, 40), (72, 32, 40)]  # tags, batch, steps: the tag sets of CoNLL-2003 and of Snips
SHAPE_GRID = list(itertools.product((5, 17, 37, 120), (1, 8, 64), (15, 200)))


def measure_shape(tag_count: int, batch: int, steps: int) -> dict[str, dict[str, float]]:
    crf, peer = CRF(tag_count), torchcrf.CRF(tag_count, batch_first=True)
    peer.load_state_dict(crf.state_dict())
    emissions = torch.randn(batch, steps, tag_count, requires_grad=True)
    tags = torch.randint(tag_count, (batch, steps))
    lengths = torch.randint(steps // 5, steps + 1, (batch,))
    lengths[0] = steps
    mask = torch.arange(steps) < lengths[:, None]  # excluded from the peer's time
    peer_inputs, rnnhub_inputs = [emissions, *peer.parameters()], [emissions, *crf.parameters()]

    def compute_peer_loss() -> tuple[torch.Tensor, ...]:
        loss = -peer(emissions, tags, mask)
        return loss, *torch.autograd.grad(loss, peer_inputs)

    def compute_rnnhub_loss() -> tuple[torch.Tensor, ...]:
        loss = crf.nll(emissions, tags, lengths=lengths).sum()
        return loss, *torch.autograd.grad(loss, rnnhub_inputs)

    for actual, expected in zip(compute_rnnhub_loss(), compute_peer_loss(), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * expected.abs().max().item())
    loss = measure_min_times({"peer": compute_peer_loss, "rnnhub": compute_rnnhub_loss})

    with torch.no_grad():
        decoders = {
            "peer": lambda: peer.decode(emissions, mask),
            "rnnhub": lambda: crf.decode(emissions, lengths=lengths),
        }
        # Paths that tie to within rounding may differ, so their scores are compared.
        paths = [[row + [0] * (steps - len(row)) for row in decode()] for decode in decoders.values()]
        torch.testing.assert_close(*(crf.nll(emissions, path, lengths=lengths) for path in paths))
        return {"loss": loss, "decoding": measure_min_times(decoders)}


def main() -> None:
    torch.manual_seed(0)
    ratios: dict[str, list[float]] = {"loss": [], "decoding": []}
    columns = " | ".join(f"{work}: pytorch-crf, ms | rnnhub, ms | ratio" for work in ratios)
    print(describe_machine(), f"\n\n| tags | batch | steps | {columns} |\n" + "| --- " * 9 + "|")
    for shape in TYPICAL_SHAPES if "--quick" in sys.argv else TYPICAL_SHAPES + SHAPE_GRID:
        cells = [str(size) for size in shape]
        for work, times in measure_shape(*shape).items():
            ratios[work].append(times["peer"] / times["rnnhub"])
            cells += [f"{1e3 * times['peer']:.2f}", f"{1e3 * times['rnnhub']:.3f}", f"{ratios[work][-1]:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
    print()
    for work, values in ratios.items():
        print(f"{work}: {summarize_ratios(values)}")


if __name__ == "__main__":
    main()
