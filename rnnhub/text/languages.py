"""Language names and codes, as they appear in column names and file suffixes."""

import re

_ALIASES = (  # the code first
    ("en", "eng", "english", "englisch", "英文", "英语"),
    ("de", "deu", "ger", "german", "deutsch"),
    ("zh", "zho", "cmn", "zh-cn", "chinese", "中文"),
)
LANGUAGE_CODE_PATTERN = r"[a-z]{2,3}(?:[-_][a-z]{2,4})?"  # de, deu, pt-br
LANGUAGE_NAMES = tuple(name for names in _ALIASES for name in names)
_COLUMN_ROLES = ("src", "tgt", "trg", "ref", "in", "out")  # column roles that match `LANGUAGE_CODE_PATTERN`


def get_language_aliases(language: str | None) -> tuple[str, ...]:
    """Return `language` followed by its known names."""
    if language is None:
        return ()
    return language, *next((names for names in _ALIASES if language.lower() in names), ())


def get_language_code(name: str | None) -> str | None:
    """Return the base code, such as "de" for "German" or "de_AT", or None if `name` is not a known name or a code."""
    name = (name or "").lower()
    if name not in LANGUAGE_NAMES and (name in _COLUMN_ROLES or not re.fullmatch(LANGUAGE_CODE_PATTERN, name)):
        return None
    name = re.split("[-_]", name)[0]
    return next((names[0] for names in _ALIASES if name in names), name)
