"""The style, fonts and saving of figures. matplotlib is imported only when a figure is created."""

import contextlib
import functools
import importlib.util
import logging
import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rnnhub.utils.atomic import write_atomically
from rnnhub.utils.errors import RnnhubError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

logger = logging.getLogger(__name__)

FigurePath = str | os.PathLike[str]

CREATOR = "Drawn by rnnhub"  # stored in the file's metadata; only a file that has it is overwritten
CREATOR_KEYS = {".png": "Software", ".svg": "Creator"}
FONTS = ("DejaVu Sans", "Noto Sans CJK SC")  # each character uses the first font that has its glyph
# The colorblind-safe Okabe-Ito palette, plus two colors.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#882255", "#888888")
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # otherwise two dollar signs in the user's text would be parsed as math
    "axes.prop_cycle": f"cycler(color={COLORS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "figure.titlesize": 11,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "savefig.dpi": 130,
    "svg.hashsalt": "rnnhub",  # makes the SVG output deterministic
}


@contextlib.contextmanager
def create_figure(path: FigurePath | None, width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure of `width` by `height` inches, and save it on exit unless `path` is None.

    The style applies only inside the block, and pyplot is not used. Pass user text through `escape_unrenderable`.
    """
    check_figure_path(path)
    import matplotlib.style
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", STYLE | {"font.family": _list_font_families()}]):
        figure = Figure((width, height), layout="constrained")
        yield figure
        if path is not None:
            suffix = Path(path).suffix.lower()
            metadata = {"Date": None, CREATOR_KEYS[suffix]: CREATOR}
            with write_atomically(Path(path)) as temporary_path:
                figure.savefig(temporary_path, format=suffix[1:], metadata=metadata)


def check_figure_path(path: FigurePath | None) -> None:
    """Raise if a figure cannot be saved to `path`. Call it before computing the figure's data."""
    _check_plots_extra()
    if path is None:
        return
    path = Path(path)
    if path.suffix.lower() not in CREATOR_KEYS:
        raise RnnhubError(f"A figure's file name must end in .png or .svg; got {str(path)!r}.")
    if not path.parent.is_dir():
        raise RnnhubError(f"Cannot write {path}: the directory {path.parent} does not exist.")
    if path.exists() and not _is_replaceable(path):
        raise RnnhubError(f"{path} exists and is not a figure that rnnhub created. Remove it, or choose another name.")


def _check_plots_extra() -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "noto_cjk_sans_otc"))):
        raise RnnhubError("Figures require the plots extra: pip install 'rnnhub[plots]'.")


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` is an empty file or a figure that rnnhub created."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        header = file.read(1024)
    return not header or CREATOR.encode() in header


def escape_unrenderable(texts: Sequence[str]) -> list[str]:
    """Return each text on one line, with code points in place of invisible characters and missing glyphs."""
    _check_plots_extra()
    characters = set("".join(texts))
    invisible = {c for c in characters if unicodedata.category(c) in ("Cc", "Cf", "Cs", "Cn", "Zl", "Zp")}
    charmaps = [_get_code_points(family) for family in _list_font_families()]
    missing = {c for c in characters - invisible if not any(ord(c) in charmap for charmap in charmaps)}
    if missing:
        logger.warning(
            f"No font has {' '.join(sorted(missing)[:8])}, so the figure shows their code points instead. "
            "Set font.family in matplotlibrc to a font that has them."
        )
    table = {ord(c): f"<{ord(c):04X}>" for c in invisible | missing} | {ord("\n"): "↵", ord("\t"): "⇥"}
    return [text.translate(table) for text in texts]


def _list_font_families() -> list[str]:
    """Return `FONTS`, followed by the user's `font.family` as a fallback for other scripts."""
    import matplotlib

    _add_cjk_font()
    return list(dict.fromkeys([*FONTS, *matplotlib.rcParams["font.family"]]))


@functools.cache
def _add_cjk_font() -> None:
    from matplotlib.font_manager import fontManager
    from noto_cjk_sans_otc import FONT_PATH

    fontManager.addfont(str(FONT_PATH))


@functools.cache
def _get_code_points(family: str) -> frozenset[int]:
    from matplotlib.font_manager import FontProperties, findfont, get_font

    return frozenset(get_font(findfont(FontProperties(family=[family]))).get_charmap())
