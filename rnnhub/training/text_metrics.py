"""Metrics of generated texts: BLEU and chrF from the sacrebleu package, and exact match."""

import json
import operator
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from rnnhub.text.sentences import is_chinese


class TextMetrics(torchmetrics.Metric):
    """The texts of all ranks are scored as one corpus, so the result equals sacrebleu's for any world size."""

    full_state_update = False
    pairs: list[Tensor]  # the bytes of JSON lines, because ranks exchange only tensors
    totals: Tensor  # the summed negative log-likelihood, and the token count

    def __init__(self, decoding_options: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.decoding_options = decoding_options  # with which this pass generates its outputs
        self.add_state("pairs", [], "cat")
        self.add_state("totals", torch.zeros(2, dtype=torch.float64), "sum")

    def update(self, outputs: list[str], references: list[str], token_nll: Tensor) -> None:
        line = json.dumps(list(zip(outputs, references, strict=True))) + "\n"
        self.pairs.append(torch.frombuffer(bytearray(line.encode()), dtype=torch.uint8))
        self.totals += torch.tensor([token_nll.cpu().double().sum(), len(token_nll)], dtype=torch.float64)

    def compute(self) -> dict[str, Any]:
        from sacrebleu import BLEU, CHRF

        lines = dim_zero_cat(self.pairs).cpu().numpy().tobytes().splitlines()
        outputs, references = zip(*(pair for line in lines for pair in json.loads(line)), strict=True)
        language = "zh" if 2 * sum(map(is_chinese, references)) > len(references) else ""  # selects BLEU's tokenizer
        # `force` only silences a warning about text that looks tokenized.
        metrics = {"bleu": BLEU(trg_lang=language, force=True), "chrf": CHRF()}
        scores = {name: metric.corpus_score(outputs, [references]).score for name, metric in metrics.items()}
        nll, token_count = self.totals.tolist()
        exact_match = sum(map(operator.eq, outputs, references)) / len(references)
        return scores | {"exact_match": exact_match, "loss": nll / max(1, token_count), "rows": len(references)}
