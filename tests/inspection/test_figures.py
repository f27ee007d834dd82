"""The `inspect` command, and the figure files that it writes."""

import sys
import xml.etree.ElementTree as ElementTree

import numpy as np
import PIL.Image
import pytest

import rnnhub
from rnnhub import RnnhubError, inspection
from rnnhub.inspection.activations import Activations
from rnnhub.inspection.heat_maps import Alignments, HeatMap, PoolingAttention, PoolingWeights
from rnnhub.utils import plotting
from tests.helpers import run_cli, write_language_modeling_data
from tests.processes import assert_succeeded, run_process

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as for a missing glyph, or a layout that does not fit

SPECIAL_LABELS = ["$x_{$", r"$\bad$", "<&-->", "\0\x1b\ud800\uffff", "_hidden", "月光", "", " ", "\n", "long" * 50]


@pytest.mark.parametrize(
    ("arguments", "expected_output"),
    [
        (["gradients", "lstm", "irnn", "--steps", 9, "--scale", 2], "irnn"),
        (["model-gradients", "ner-en", "Ada left Oslo."], "layer 2, backward"),
        (["cliff", "--steps", 5], ""),
        (["surface", "ner-en", "names.conll", "--points", 3, "data.batch_size=2"], ""),
        (["gates", "lm-poems-zh", "床前明月光，疑是地上霜。"], ""),
        (["attention", "translate-zh-en", "你好。我喜欢猫。"], ""),
        (["transitions", "ner-en", "PER", "LOC"], ""),
        (["zipf", "sample-tickets"], "exponent"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_inspect_subcommand_writes_png(tmp_path, monkeypatch, arguments, expected_output):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names.conll").write_text("Ada B-PER\nleft O\n", "utf-8")
    result = run_cli("inspect", *arguments, "--out", "a.PNG")
    assert (result.status, result.err) == (0, "")
    assert expected_output in result.out
    with PIL.Image.open("a.PNG", formats=["PNG"]) as image:
        assert np.ptp(np.asarray(image.convert("RGB")), axis=2).max() > 100  # something is drawn in color


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gradients", "lstn"], "Did you mean 'lstm'"),
        (["gradients", "--steps", 10**9], "steps must be an integer from 2 to 1,000"),
        (["gradients", "--scale", "nan"], "each a positive number"),
        (["gradients", "--seed", -1], "seed must be"),
        (["model-gradients", "ner-en", "a"], "has one step"),
        (["gates", "ner-en", " "], "is empty"),
        (["gates", "ner-en", "\u200b"], "has no tokens"),
        (["gates", "ner-en", "a " * 401], "401 steps; the maximum is 400"),
        (["gates", "ner-en", "a" * 10**6], "1,000,000 characters"),
        (["gates", "ner-en", "a", "--layer", 3], "from 1 to 2"),
        (["gates", "lm-poems-zh", "月", "--backward"], "no backward direction"),
        (["attention", "ner-en", "a"], "no attention in ner-en"),
        (["attention", "translate-zh-en", "你好。" * 7], "7 sentences"),
        (["attention", "translate-zh-en", "好" * 601], "601 characters"),
        (["transitions", "lm-poems-zh"], "no CRF in lm-poems-zh"),
        (["transitions", "ner-en", "PERS"], "Did you mean 'PER'"),
        (["surface", "ner-en", "sample-orders", "--points", 2], "points must be"),
        (["surface", "ner-en", "sample-orders", "optim.lr=1"], "optim.lr does not apply"),
        (["zipf", "sample-tickets", "--task", "forecasting"], "reads numbers"),
        (["zipf", "sample-tickets", "data.text_colum=a"], "Did you mean 'data.text_column'"),
    ],
    ids=lambda value: "" if isinstance(value, list) else value,
)
def test_inspect_rejects_invalid_arguments_in_one_line(tmp_path, arguments, message):
    result = run_cli("inspect", *arguments, "--out", tmp_path / "a.svg")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert message in result.err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "result",
    [
        Alignments("$a_$ 月", [HeatMap(SPECIAL_LABELS, SPECIAL_LABELS, np.eye(10))]),
        PoolingAttention(
            "\x01$^$",
            [
                PoolingWeights(SPECIAL_LABELS * 5, np.full(50, 0.1), [0, 45]),
                PoolingWeights(["1", "2"], np.ones(2), [0]),
            ],
        ),
    ],
    ids=["alignments", "pooling"],
)
def test_draw_escapes_labels_in_valid_svg(tmp_path, result):
    figure = inspection.draw(result, tmp_path / "a.svg")
    labels = [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert labels[:9] == [*SPECIAL_LABELS[:3], "<0000><001B><D800><FFFF>", *SPECIAL_LABELS[4:6], "…", "␣", "↵"]
    glyphs = {element.get("id", "") for element in ElementTree.parse(tmp_path / "a.svg").iter()}
    assert any(glyph.startswith("NotoSansCJKsc") for glyph in glyphs)  # as outlines, so a viewer needs no font
    assert not any(glyph.startswith("LastResort") for glyph in glyphs)


def test_inspection_converts_or_rejects_argument_types():
    assert list(inspection.gradients("gru", steps=3, scales=2).norms) == ["Recurrent weights × 2"]
    with pytest.raises(RnnhubError, match="layer must be an integer from 1 to 2; got 1.0"):
        inspection.gates("ner-en", "Ada", layer=1.0)
    with pytest.raises(RnnhubError, match="must be one text; got a list"):
        inspection.gates("ner-en", ["Ada left.", "Bo"])


def test_draw_uses_integer_ticks_without_tokens():
    figure = inspection.draw(Activations("", None, {}, {"h": np.eye(22)}, [0]))
    assert all(tick.is_integer() for tick in figure.axes[0].get_xticks())


def test_escape_unrenderable_writes_code_point(caplog):
    assert plotting.escape_unrenderable(["aก한か繁"]) == ["a<0E01>한か繁"]
    assert "No font has ก" in caplog.text


def test_escape_unrenderable_uses_matplotlibrc_font():
    import matplotlib

    assert plotting.escape_unrenderable(["𝒜"]) == ["<1D49C>"]
    with matplotlib.rc_context({"font.family": "STIXGeneral"}), plotting.create_figure(None, 1, 1):
        assert plotting.escape_unrenderable(["𝒜"]) == ["𝒜"]
    assert matplotlib.rcParams["text.parse_math"]


@pytest.mark.parametrize("name", ["a.png", "a.svg"])
def test_create_figure_replaces_only_figures_atomically(tmp_path, name):
    def write_figure(text, path=tmp_path / name, **options):
        with plotting.create_figure(path, 1, 1) as figure:
            figure.text(0, 0, text, **options)
        return path.read_bytes()

    first = write_figure("a")
    assert write_figure("b") != first == write_figure("a")
    with pytest.raises(ValueError, match="Unknown symbol"):
        write_figure(r"$\bad$", parse_math=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [first]

    (tmp_path / name).write_text("my notes", "utf-8")
    (tmp_path / "directory.png").mkdir()
    expected_errors = {
        name: "not a figure",
        "directory.png": "not a figure",
        "a.csv": "must end in",
        "b/a.png": "not exist",
    }
    for path, message in expected_errors.items():
        with pytest.raises(RnnhubError, match=message):
            write_figure("a", tmp_path / path)
    assert (tmp_path / name).read_text("utf-8") == "my notes"


@pytest.mark.parametrize("name", ["figure.png", "figure.svg"])
def test_create_figure_keeps_image_from_another_program(tmp_path, name):
    from matplotlib.figure import Figure

    Figure((1, 1)).savefig(path := tmp_path / name)
    expected = path.read_bytes()
    with pytest.raises(RnnhubError, match="not a figure that rnnhub created"), plotting.create_figure(path, 1, 1):
        pass
    assert path.read_bytes() == expected


def test_only_draw_requires_plots_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(RnnhubError, match=r"pip install 'rnnhub\[plots\]'"):
        inspection.draw(inspection.transitions("ner-en"))


def test_inspection_rejects_ngram_model(tmp_path):
    data = write_language_modeling_data(tmp_path)
    rnnhub.train({"task": "language_modeling", "model": {"ngram": 2}, "data": {"source": str(data)}}, tmp_path / "m")
    with pytest.raises(RnnhubError, match="no recurrent layer"):
        inspection.gates(tmp_path / "m", "we saw")
    with pytest.raises(RnnhubError, match="no weights"):
        inspection.surface(tmp_path / "m", data)


@pytest.mark.slow
def test_only_draw_imports_matplotlib():
    code = """
import sys, rnnhub, rnnhub.cli
from rnnhub import inspection

rnnhub.pipeline("ner-en")("Ada left.")
scores = inspection.transitions("ner-en")
assert not {"matplotlib", "lightning"} & set(sys.modules)
inspection.draw(scores)
assert "matplotlib" in sys.modules and "matplotlib.pyplot" not in sys.modules
"""
    assert_succeeded(run_process(sys.executable, "-c", code))
