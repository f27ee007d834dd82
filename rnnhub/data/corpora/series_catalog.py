"""The catalog's time series. Each is one file, which is split by time when it is read."""

import dataclasses

from rnnhub.data.corpora.entry import Corpus, GitHubSource

_DATASETS = "jbrownlee/Datasets", "d20fcb6402ae34e653d4513b00f39257bb37ed7f"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SeriesCorpus(Corpus):
    language: tuple[str, ...] = ()
    split_steps: tuple[int, int, int]  # of training, validation and test, from the start


SERIES_CORPORA: list[Corpus] = [
    SeriesCorpus(
        name="etth1",
        title="ETTh1, an electricity transformer's hourly loads and oil temperature",
        credit="Zhou et al. 2021",
        terms="CC BY-ND 4.0, says the publisher; its card on the Hugging Face Hub says CC BY 4.0.",
        license="cc-by-nd-4.0",
        hub_id="ett",
        notes="The usual split: the first 8,640 hours train, the next 2,880 validate and the next 2,880 test. "
        "The last 3,020 are not used.",
        source=GitHubSource(
            "zhouhaoyi/ETDataset", "1d16c8f4f943005d613b5bc962e9eeb06058cf07", {"ETTh1.csv": "ETT-small/ETTh1.csv"}
        ),
        split_steps=(8640, 2880, 2880),
    ),
    SeriesCorpus(
        name="monthly_sunspots",
        title="Monthly sunspot numbers, 1749 to 1983",
        credit="Andrews and Herzberg 1985, through the Time Series Data Library",
        terms="The source states no licence.",
        license="unknown",
        notes="The split is rnnhub's own: training ends with 1895, validation with 1939, and test with 1983.",
        source=GitHubSource(*_DATASETS, {"monthly-sunspots.csv": "monthly-sunspots.csv"}),
        split_steps=(1764, 528, 528),  # validation and test each have four solar cycles
    ),
    SeriesCorpus(
        name="daily_min_temperatures",
        title="Daily minimum temperatures in Melbourne, 1981 to 1990",
        credit="Australian Bureau of Meteorology, through the Time Series Data Library",
        terms="The source states no licence.",
        license="unknown",
        notes="The split is rnnhub's own: training ends with 1986, validation with 1988, and test with 1990. "
        "Two days are missing.",
        source=GitHubSource(*_DATASETS, {"daily-min-temperatures.csv": "daily-min-temperatures.csv"}),
        split_steps=(2191, 731, 730),
    ),
]
