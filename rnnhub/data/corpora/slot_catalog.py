"""The catalog's corpora of slots and intents."""

import json
from pathlib import Path

from rnnhub.data.corpora.entry import Corpus, GitHubSource, derive_corpus
from rnnhub.data.corpora.splitting import SPLITS, assign_split, normalize_for_matching


def prepare_smp2019(source: Path) -> dict[str, str]:
    splits: dict[str, list[object]] = {split: [] for split in SPLITS}
    for item in json.loads((source / "train.json").read_bytes()):
        splits[assign_split(normalize_for_matching(item["text"]), 10)].append(item)
    return {f"{split}.json": json.dumps(items, ensure_ascii=False, indent=2) + "\n" for split, items in splits.items()}


def _prepare_travel_zh(smp_directory: Path) -> dict[str, str]:
    from rnnhub.data.synthetic.travel import prepare_travel_zh  # it loads its word lists on import

    return prepare_travel_zh(smp_directory)


_SMP2019 = Corpus(
    name="smp2019",
    title="SMP2019 Chinese slots and intents",
    language="zh",
    credit="SMP2019 ECDT, task 1",
    terms="The source states no licence.",
    license="unknown",
    notes="SMP2019's splits are rnnhub's own, made from the 2,579 official training items by a hash of their text.",
    source=GitHubSource(
        "OnionWang/SMP2019-ECDT-NLU", "8a014cc516484257af71d5957e656fc51236501a", {"train.json": "dataSet/train.json"}
    ),
    prepare=prepare_smp2019,
)

SLOT_CORPORA = [
    Corpus(
        name="atis",
        title="ATIS flight requests, with slots and intents",
        language="en",
        credit="Hemphill et al. 1990; split by Goo et al. 2018",
        terms="This copy states no licence; the corpus was first distributed by the LDC.",
        license="unknown",
        notes="52 validation and 13 test sentences also occur in the training split. "
        "Both have a few slots and intents that training lacks.",
        source=GitHubSource(
            "MiuLab/SlotGated-SLU",
            "61f0307c729b1fad479ef1de94aa5ac5dee601b0",
            {
                f"{split}.{file}": f"data/atis/{directory}/{file}"
                for split, directory in {"train": "train", "validation": "valid", "test": "test"}.items()
                for file in ("seq.in", "seq.out", "label")
            },
        ),
    ),
    _SMP2019,
    derive_corpus(
        _SMP2019,
        name="travel_zh",
        title="Chinese travel requests",
        notes="300 training rows are real: SMP2019's about trains, flights, buses and maps. The others are "
        "model-written: those rows with new places, dates and times, and sentences from a seeded grammar. "
        "Validation and test are real SMP2019 rows alone. The parts of a place, such as a city and its airport, "
        "are one span.",
        prepare=_prepare_travel_zh,
    ),
]
