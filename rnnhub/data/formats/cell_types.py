"""Classification of a table cell as a number, a date or a missing value."""

import re

import numpy as np

NULL_MARKERS = {".", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none"}
MISSING_MARKERS = {"", "-", "--", "–", "—", *NULL_MARKERS}
# By decimal separator. The other separator may group thousands.
NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[-+]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:e[-+]?\d+)?%?"
    )
    for decimal, group in (".,", ",.")
}
_TO_ASCII = {ord("−"): "-"} | {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}  # NFKC maps 10² to 102
_NUMBER_FORMATTING = re.compile(r"[$€£¥₹]|(?<=\d)[\s'’](?=\d{3}(?!\d))|(?<=\d)\s(?=%)")
_DATE_PREFIX = re.compile(
    r"\d{1,4}([./-])\d\d?\1\d{1,4}(?![\d.,])|\d{4}[/年QM-]|(\d\d?/|Q\d.)\d{4}$"
    r"|.{0,16}\b(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec).*\d\d",
    re.IGNORECASE,
)
_QUANTITY = re.compile(r"[-+]?\d[\d.,]*\s?[^\d\s]{1,6}|(?:[A-Z]{3}\s|[A-Z]{1,2}\$\s?)-?\d[\d.,]*")


def normalize_number(value: object) -> str:
    """Remove currency signs and grouping spaces, and rewrite "(5)" and "5-" as "-5" and booleans as digits."""
    text = _NUMBER_FORMATTING.sub("", str(value).lower().translate(_TO_ASCII)).strip()
    return {"true": "1", "false": "0"}.get(text) or re.sub(r"^\((.+)\)$|^(.*\d)-$", r"-\1\2", text)


def is_missing(value: object) -> bool:
    return str(value).strip().lower() in MISSING_MARKERS


def is_number(value: object) -> bool:
    text = normalize_number(value)
    return any(pattern.fullmatch(text) for pattern in NUMBER_PATTERNS.values())


def is_quantity(value: object) -> bool:
    """Return whether `value` is a number with a unit or a currency code, such as "12 kW" or "USD 5"."""
    return isinstance(value, str) and bool(_QUANTITY.fullmatch(value.strip()))


def is_date(value: object) -> bool:
    if isinstance(value, str):
        return bool(_DATE_PREFIX.match(value.strip()))
    return isinstance(value, np.datetime64) or hasattr(value, "year")


def is_value(value: object) -> bool:
    """Return whether `value` is a number or resembles a time, and so is unlikely to be a column name."""
    return is_number(value) or bool(re.search(r"^\d.*\d\d$|^\w{3,9} \d\d?, \d{4}", str(value)))
