"""For any input, a parser returns a result or raises RnnhubError. tests/data fuzzes the individual readers."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import rnnhub
from rnnhub.audio.reading import read_audio
from rnnhub.data.formats.word_vectors import read_word_vectors
from rnnhub.data.timeseries.table import NumberSettings, NumericTable
from rnnhub.hub.manifest import CONFIG_NAME, WEIGHTS_NAME
from rnnhub.workflows.plan import build_plan
from rnnhub.workflows.recipes import apply_overrides, parse_overrides, read_recipe
from tests.audio.sounds import FORMATS, encode_audio, make_tone
from tests.helpers import MODEL_TYPES, TASK_DATA, edit_json, get_tiny_model_directory, make_data_module, make_inputs

EDITS = st.lists(st.tuples(st.integers(0, 150), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([0, 1, -1, 3, 65_536, 10**30, 0.5, 1e308, "", "a", "../a", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "a"]), inner, max_size=2),
    max_leaves=4,
)


def allow_rejection(unless):
    """Suppress RnnhubError, except for a valid example. Otherwise a parser that rejects everything would pass."""
    return contextlib.nullcontext() if unless else contextlib.suppress(rnnhub.RnnhubError)


def make_text_strategy(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=10).map("".join)


NUMBERS = make_text_strategy(*"0123.,-+e%$() '−²٢\t", "000", "9" * 400, "inf", "nan", "true", "1_0")
YAML = make_text_strategy(*"[]{}:,'\" \n-?&*!|#a1.e_\0", "!!int ", "!!timestamp ", "!!set ", "<<", "&a ", "*a", "null")


def apply_edits(content, edits):
    for start, length, replacement in edits:
        content = content[:start] + replacement + content[start + length :]
    return content


def overwrite_bytes(content, edits):
    """Apply `edits` without shifting other bytes, so that header fields change and not only the magic number."""
    return apply_edits(content, [(start, len(replacement), replacement) for start, _, replacement in edits])


@pytest.fixture(scope="module")
def temporary_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing")


@settings(max_examples=200)
@given(st.lists(NUMBERS, min_size=1, max_size=3), st.sampled_from([None, ".", ","]))
@example(["1 230", "(2)"], None)
def test_parse_numbers_returns_or_raises_rnnhub_error(cells, decimal):
    with allow_rejection(unless=cells == ["1 230", "(2)"]):
        values = NumericTable("t", {"v": np.array(cells, object)}).parse_numbers(["v"], NumberSettings(decimal=decimal))
        assert values.shape == (len(cells), 1)
        assert not np.isinf(values).any()


@settings(max_examples=200)
@given(make_text_strategy("a", "A", " ", "\t", "\n", "1", " 2", " -0.5", " nan", " 1e99", "²", "\xa0"), st.booleans())
@example("a 2 -0.5", False)
@pytest.mark.filterwarnings("ignore:overflow")
def test_read_word_vectors_returns_or_raises_rnnhub_error(temporary_directory, text, lowercase):
    (path := temporary_directory / "vectors.txt").write_text(text, "utf-8")
    with allow_rejection(unless=text == "a 2 -0.5"):
        vectors = read_word_vectors(path, 2, {"a"}, lowercase)
        assert np.isfinite(np.stack(list(vectors.values()))).all()


@settings(max_examples=200)
@given(make_text_strategy("optim", "seed", "lr", ".", "=", " "), YAML)
@example("a", "[!!int a]")
@example("a", "{[a]: 1}")
@example("a", "[" * 999 + "]" * 999)
@example("a", "9" * 5000)
@example("seed", "1")
def test_apply_overrides_returns_or_raises_rnnhub_error(key, text):
    with allow_rejection(unless=(key, text) == ("seed", "1")):
        apply_overrides({"optim": {}}, parse_overrides([f"{key}={text}", f"optim.lr=[{text}]"]))


@settings(max_examples=200)
@given(YAML)
@example("!!timestamp a")
@example("!!bool a")
@example("[" * 999)
@example("a")
def test_read_recipe_returns_or_raises_rnnhub_error(temporary_directory, text):
    (path := temporary_directory / "recipe.yaml").write_text(f"task: {text}", "utf-8")
    with allow_rejection(unless=text == "a"):
        assert isinstance(read_recipe(path), dict)


@pytest.mark.parametrize("task", TASK_DATA)
@settings(max_examples=30)
@given(data=st.data(), value=VALUES)
def test_build_plan_returns_or_raises_rnnhub_error(task, data, value):
    recipe = {"task": task, "data": {"source": "unread.csv"}}
    plan = build_plan(recipe, {"data.batch_size": 3})
    assert plan.data.settings.batch_size == 3
    sections = {"model": plan.module.config, "data": plan.data.settings, "optim": plan.module.optim, "card": plan.card}
    keys = [
        f"{section}.{name}"
        for section, section_settings in sections.items()
        for name in type(section_settings).model_fields
    ]
    with contextlib.suppress(rnnhub.RnnhubError):
        build_plan(recipe, {data.draw(st.sampled_from([*keys, *sections, "seed", "trainer"])): value})


@pytest.mark.parametrize(("format", "subtype"), FORMATS)
@given(edits=EDITS)
@example(edits=[])
def test_read_audio_decodes_or_rejects_mutated_header(format, subtype, edits):
    with allow_rejection(unless=not edits):
        samples = read_audio(overwrite_bytes(encode_audio(make_tone(0.1), 16_000, format, subtype), edits))
        assert (samples.ndim, samples.dtype) == (1, np.float32)
        assert np.isfinite(samples).all()


@pytest.mark.parametrize("task", TASK_DATA)
@settings(max_examples=30)
@given(edits=EDITS)
@example(edits=[])
def test_read_records_parses_or_rejects_mutated_file(temporary_directory, task, edits):
    path = TASK_DATA[task](temporary_directory, 4, 0)
    path.write_bytes(apply_edits(path.read_bytes(), edits))
    with allow_rejection(unless=not edits):
        data = make_data_module(task, path)
        assert list(data.read_records(data.sources["train"])) or edits


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@settings(max_examples=40)
@given(data=st.data(), value=VALUES)
@example(data=None, value=None)
def test_pipeline_runs_or_rejects_mutated_config(temporary_directory, model_type, data, value):
    directory = shutil.copytree(
        get_tiny_model_directory(model_type), temporary_directory / model_type, dirs_exist_ok=True
    )
    saved = json.loads((directory / CONFIG_NAME).read_bytes())
    if data is not None:
        keys = [*(("model", key) for key in saved["model"]), *((None, key) for key in saved)]
        section, key = data.draw(st.sampled_from(keys))
        edit_json(directory / CONFIG_NAME, lambda config: config.get(section, config).update({key: value}))
    with allow_rejection(unless=data is None):
        pipeline = rnnhub.pipeline(directory)
        assert len(pipeline(make_inputs(pipeline.model.task, ["we saw Oslo"]))) == 1


@given(edits=EDITS)
@example(edits=[])
def test_pipeline_runs_or_rejects_mutated_weights_header(temporary_directory, edits):
    directory = shutil.copytree(get_tiny_model_directory("ngram"), temporary_directory / "weights", dirs_exist_ok=True)
    edit_json(directory / CONFIG_NAME, lambda config: config.pop("checksums"))
    (directory / WEIGHTS_NAME).write_bytes(overwrite_bytes((directory / WEIGHTS_NAME).read_bytes(), edits))
    with allow_rejection(unless=not edits):
        assert rnnhub.pipeline(directory).score("we saw") < 0
