"""The `travel_zh` corpus: SMP2019's travel requests, and generated ones for training."""

import itertools
import json
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from rnnhub.data.corpora.splitting import SPLITS, join_lines, normalize_for_matching, read_corpus_lines
from rnnhub.data.synthetic import travel_values
from rnnhub.data.synthetic.travel_values import CHARACTERS, RULES

Row = dict[str, Any]  # a text and its spans

GRAMMAR_ROW_COUNT = 60_000
VARIANTS_PER_ROW = 10  # copies of each real training row, with resampled values
LABELS = {"A": "departure", "B": "destination", "D": "date", "T": "time"}
# The template of the README's example, which is never generated so that the example is unseen.
RESERVED_TEMPLATE = "我想在{D}从{A}抵达{B}"
_TRAVEL_DOMAINS = ("train", "flight", "bus", "map")
_SMP_SLOTS = {"A": "Src|startLoc_.*", "B": "Dest|endLoc_.*", "D": "startDate_date", "T": "startDate_time"}
_SAMPLERS = {
    **dict.fromkeys("ABX", travel_values.sample_location),
    "D": travel_values.sample_date,
    "T": travel_values.sample_time,
    "W": travel_values.sample_filler,
}
FILLER_PROBABILITY = 0.1  # after each rule
TRADITIONAL_PROBABILITY = 0.04  # for each row
_RULES_WITHOUT_FILLER = ("go", "link", "is")  # a location follows these directly
_TO_TRADITIONAL = str.maketrans(CHARACTERS["simplified"], CHARACTERS["traditional"])


def prepare_travel_zh(smp_directory: Path) -> dict[str, str]:
    splits = {}
    for split in SPLITS:
        items = json.loads("\n".join(read_corpus_lines(smp_directory, f"{split}.json")))
        splits[split] = [convert_slots_to_spans(item) for item in items if item["domain"] in _TRAVEL_DOMAINS]
    rng = random.Random(0)
    templates = [
        *map(extract_template, splits["train"] * VARIANTS_PER_ROW),
        *itertools.islice(generate_templates(rng), GRAMMAR_ROW_COUNT),
    ]
    held_out = {normalize_for_matching(row["text"]) for row in splits["validation"] + splits["test"]}
    generated = (sample_row(template, rng) for template in templates)
    splits["train"] += [row for row in generated if normalize_for_matching(row["text"]) not in held_out]
    return {
        f"{split}.jsonl": join_lines(json.dumps(row, ensure_ascii=False) for row in rows)
        for split, rows in splits.items()
    }


def convert_slots_to_spans(item: dict[str, Any]) -> Row:
    """Convert SMP2019's slots to spans. It labels province, city and landmark separately; adjacent ones are merged."""
    text = item["text"]
    roles = ["-"] * len(text)
    for role, names in _SMP_SLOTS.items():
        for value in (value for name, value in item["slots"].items() if re.fullmatch(names, name)):
            starts = [match.start() for match in re.finditer(re.escape(value), text)]
            start = next((start for start in starts if roles[start] in ("-", role)), starts[0])
            roles[start : start + len(value)] = role * len(value)
    runs = re.finditer(r"(\w)\1*", "".join(roles))
    return {"text": text, "spans": [[*run.span(), LABELS[run[1]]] for run in runs]}


def extract_template(row: Row) -> str:
    """Return the row's text with a placeholder, such as {A}, for each span."""
    text, roles = row["text"], {label: role for role, label in LABELS.items()}
    for start, end, label in reversed(row["spans"]):
        text = f"{text[:start]}{{{roles[label]}}}{text[end:]}"
    return text


def sample_row(template: str, rng: random.Random) -> Row:
    row = fill_template(template, (_SAMPLERS[role](rng) for role in re.findall(r"\{(\w)\}", template)))
    return row | {"text": row["text"].translate(_TO_TRADITIONAL)} if rng.random() < TRADITIONAL_PROBABILITY else row


def fill_template(template: str, values: Iterable[str]) -> Row:
    """Replace the template's placeholders by `values`, in order, and return the text with its spans."""
    text, *pieces = re.split(r"\{(\w)\}", template)
    spans = []
    for role, value, literal in zip(pieces[::2], values, pieces[1::2], strict=True):
        if role in LABELS:
            spans.append([len(text), len(text) + len(value), LABELS[role]])
        text += value + literal
    return {"text": text, "spans": spans}


def generate_templates(rng: random.Random) -> Iterator[str]:
    """Yield an endless sequence of templates from the grammar."""
    alternatives = {name: rule.split() for name, rule in RULES.items()}

    def expand_text(text: str) -> str:
        while choice := re.search(r"\(([^()]*)\)", text):
            text = text[: choice.start()] + rng.choice(choice[1].split("|")) + text[choice.end() :]
        return re.sub(r"<(\w+)>", lambda rule: expand_rule(rule[1]), text)

    def expand_rule(rule: str) -> str:
        text = expand_text(rng.choice(alternatives[rule]))
        return text + "{W}" * (rule not in _RULES_WITHOUT_FILLER and rng.random() < FILLER_PROBABILITY)

    while True:
        template = expand_text("<sentence>")
        if normalize_for_matching(template.replace("{W}", "")) != normalize_for_matching(RESERVED_TEMPLATE):
            yield template
