"""Random locations, dates, times and filler words for generated Chinese travel requests."""

import random
import tomllib
from pathlib import Path

_DATA = tomllib.loads(Path(__file__).with_name("travel_zh.toml").read_text("utf-8"))
RULES: dict[str, str] = _DATA["rules"]
CHARACTERS = {name: "".join(text.split()) for name, text in _DATA["characters"].items()}
_WORDS: dict[str, list[str]] = {name: text.split() for name, text in _DATA["words"].items()}
CITIES, _PROVINCES = _WORDS["cities"], _WORDS["provinces"]

_NATIVE, _FOREIGN = "".join(CITIES + _PROVINCES) + CHARACTERS["native"], CHARACTERS["foreign"]
_GB2312 = "".join(
    bytes([row, cell]).decode("gb2312", "ignore") for row in range(0xB0, 0xF8) for cell in range(0xA1, 0xFF)
)
_ALL = [character for character in _GB2312 if character not in CHARACTERS["cues"]]
_COMMON = _ALL[:3700]  # GB2312 lists the common characters first
_NON_NAME = [character for character in _COMMON if character not in _NATIVE + _FOREIGN + CHARACTERS["temporal"]]


def sample_filler(rng: random.Random) -> str:
    """Sample an irrelevant word. Without these, a model tags any word outside the grammar as part of a name."""
    if rng.random() < 0.2:
        return "".join(rng.choices(_NON_NAME, k=2))
    return "".join(rng.choices(_WORDS["fillers"], k=rng.choice([1, 1, 2])))


def sample_location(rng: random.Random) -> str:
    """Sample a location. Half are synthetic, so that a model must infer a span's role and boundaries from context."""
    name = rng.choice(CITIES) if rng.random() < 0.5 else _sample_synthetic_name(rng)
    weights = {
        name: 70,
        name + rng.choice(_WORDS["station_suffixes"]): 14,
        name + rng.choice(_WORDS["landmark_suffixes"]): 5,
        rng.choice(_PROVINCES) + rng.choice(["", "", "省"]) + name: 3,
        rng.choice(CITIES)
        + rng.choice(["", "市"])
        + _sample_synthetic_name(rng)
        + rng.choice(_WORDS["landmark_suffixes"]): 3,
        rng.choice(CITIES) + _sample_synthetic_name(rng) + rng.choice(["机场", "站"]): 2,
        rng.choice([*_WORDS["known_stops"], *_PROVINCES]): 4,
    }
    return rng.choices(list(weights), list(weights.values()))[0]


def _sample_synthetic_name(rng: random.Random) -> str:
    alphabets = [(_NATIVE, 2), (_NATIVE, 3), (_COMMON, 2), (_COMMON, 3), (_ALL, 2), (_FOREIGN, rng.randint(2, 6))]
    ((characters, length),) = rng.choices(alphabets, [7, 2, 2, 0.7, 1.3, 3.5])
    return "".join(rng.choices(characters, k=length - 1)) + rng.choice(rng.choice([characters, _NATIVE]))


def sample_date(rng: random.Random) -> str:
    year, month, day = rng.randint(2015, 2035), rng.randint(1, 12), rng.randint(1, 31)
    format_number, unit, separator = rng.choice((str, _format_chinese_number)), rng.choice("日号"), rng.choice("-/.")
    weights = {
        rng.choice(_WORDS["days"]): 25,
        rng.choice(_WORDS["holidays"]): 7,
        rng.choice(_WORDS["week_prefixes"]) + rng.choice("一二三四五六日天"): 20,
        f"{format_number(month)}月{format_number(day)}{unit}": 25,
        f"{format_number(month)}月{rng.choice([format_number(day), '份', '初', '底', '中旬'])}": 4,
        f"{rng.choice(['', '', '下个月', '下月', '本月', '这个月'])}{format_number(day)}{unit}": 10,
        f"{rng.choice([year, year, '今', '明'])}年{month}月{day}{unit}": 4,
        f"{year}{separator}{month:02}{separator}{day:02}": 3,
        f"{rng.choice(['两', '三', '五', '3', '10'])}天后": 2,
    }
    return rng.choices(list(weights), list(weights.values()))[0]


def sample_time(rng: random.Random) -> str:
    format_number, period = rng.choice((str, _format_chinese_number)), rng.choice(_WORDS["day_periods"])
    hour, minute = rng.randint(1, rng.choice([12, 12, 23])), rng.randrange(5, 60, 5)
    suffix = rng.choice(
        ["", "", "", "半", "半", "钟", "整", "多", "一刻", format_number(minute), f"{format_number(minute)}分"]
    )
    clock = f"{'两' if format_number(hour) == '二' else format_number(hour)}点{suffix}"
    digits = f"{hour:0{rng.randint(1, 2)}}{rng.choice('::：')}{rng.choice([0, minute]):02}"
    weights = {period: 25, period + clock: 40, clock: 20, digits: 10, period + digits: 3, f"{hour}时{minute}分": 2}
    return rng.choices(list(weights), list(weights.values()))[0]


def _format_chinese_number(number: int) -> str:
    """Write a number from 1 to 99 in Chinese characters."""
    digits = ["", *"一二三四五六七八九"]
    tens, ones = divmod(number, 10)
    return (digits[tens] if tens > 1 else "") + "十" * bool(tens) + digits[ones]
