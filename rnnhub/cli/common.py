"""The arguments and output formats that commands share."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer

Model = Annotated[
    str, typer.Argument(help="A bundled name, a directory, or owner/repo@revision on the Hugging Face Hub.")
]
Data = Annotated[str, typer.Argument(help="A file, a directory of splits, a corpus name or a Hub dataset.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings, such as data.encoding=gbk.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")


def parse_settings(settings: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE arguments into the settings that workflows take."""
    from rnnhub.workflows.recipes import parse_overrides

    return parse_overrides(settings or ())


def to_printable(text: object) -> str:
    """Replace line separators and terminal control characters with spaces."""
    return _CONTROL_CHARACTER.sub(" ", str(text))


def print_json(value: Any) -> None:
    # JSON allows some line separators unescaped, but programs that read it line by line do not.
    text = json.dumps(value, ensure_ascii=False, default=str)
    print(_CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text))


def print_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns without truncating them. Numeric columns are right-aligned."""
    from rich.cells import cell_len

    lines = [[to_printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    numeric = [all(re.fullmatch(r"[\d.,]*", cell) for cell in column[1:]) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            gap + cell if is_number else cell + gap for cell, gap, is_number in zip(line, gaps, numeric, strict=True)
        ]
        print("  ".join(cells).rstrip())
