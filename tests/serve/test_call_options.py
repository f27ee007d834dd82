"""A task's call options are the same in Python, on the command line and over HTTP."""

import json

import pytest

import rnnhub
from rnnhub.tasks import TASKS
from tests.helpers import run_cli
from tests.serve.clients import WAV, encode_base64
from tests.synthetic.numeric import make_long_table, make_ramps

pytestmark = pytest.mark.xdist_group("serve")

REVIEWS = ["A warm, funny and moving film.", "Dull."]
MODELS_AND_TEXTS = {
    "tagging": ("slots-en", ["Book a table for four in Lyon at 8 pm", ""]),
    "classification": ("sentiment-en", REVIEWS),
    "embedding": ("base-en", REVIEWS),
    "language_modeling": ("lm-shakespeare", ["What light", "O"]),
    "translation": ("translate-de-en", ["Ein Mann fährt über eine Brücke.", "Ein Hund."]),
    "autoencoding": ("autoencoder-en", REVIEWS),
    "speech": ("two-way", None),
    "signals": ("signals", None),
    "forecasting": ("forecast-sunspots", None),
    "trees": ("sentiment-tree-en", ["(((A) (dull)) (mess))", "Not bad at all."]),
}
TRANSFORMERS_OPTIONS = {"truncation": True, "max_length": 2, "padding": True, "batch_size": 8}
# Each case changes the result.
EFFECTIVE_OPTIONS = {
    "tagging": [{"intent": True}, {"ignore_labels": ["city"]}],
    "classification": [{"top_k": 2}],
    "language_modeling": [
        {"max_new_tokens": 9, "num_return_sequences": 2, "return_full_text": False},
        {"max_length": 15, "do_sample": False},
        {"temperature": 0.7, "top_k": 5, "top_p": 0.9, "seed": 3, "max_lines": 1},
        {"stop": ["e", "th"]},
    ],
    "translation": [
        {"num_beams": 3, "length_penalty": 0.5, "num_return_sequences": 2, "max_new_tokens": 4},
        {"max_length": 2, "output_attentions": True},
    ],
    "autoencoding": [
        {"reconstruct": False},
        {"output_vectors": True, "num_beams": 2, "length_penalty": 0.5, "max_new_tokens": 3},
    ],
    "speech": [
        {"return_timestamps": "word"},
        {"num_beams": 4, "beam_margin": 20, "hot_words": ["seven"], "hot_word_boost": 9},
    ],
    "signals": [{"top_k": 2}],
    "forecasting": [{"steps": 3, "level": 0.8}],
    "trees": [{"top_k": 2}, {"bracketed": False}, {"tree": True}],
}
# These must leave the result as it is.
NEUTRAL_OPTIONS = {
    "tagging": TRANSFORMERS_OPTIONS | {"aggregation_strategy": "max", "stride": 4},
    "classification": TRANSFORMERS_OPTIONS,
    "embedding": TRANSFORMERS_OPTIONS | {"normalize": True},
    "language_modeling": {"details": False},
    "translation": {"src_lang": "de", "tgt_lang": "en", "do_sample": False},
    "autoencoding": {"normalize": True},
    "speech": {"lm_weight": 2, "word_bonus": 3},
    "trees": TRANSFORMERS_OPTIONS,
}


class Interfaces:
    """One model with its inputs. Each `run_` method returns its interface's results as JSON values."""

    def __init__(self, task, model_directories, post, directory):
        self.task, self.post, (self.name, texts) = task, post, MODELS_AND_TEXTS[task]
        self.model = model_directories.get(self.name, self.name)
        self.pipeline, self.inputs, self.http_inputs = rnnhub.pipeline(self.model), texts, texts
        if task == "speech":
            (path := directory / "audio.wav").write_bytes(WAV)
            self.inputs, self.http_inputs = [path], [encode_base64(WAV)]
        elif texts is None:
            sunspots = "Sunspots\n" + "".join(f"{40 + step % 11}\n" for step in range(30))
            self.http_inputs = make_long_table(*make_ramps(1)).to_csv(index=False) if task == "signals" else sunspots
            (path := directory / "table.csv").write_text(self.http_inputs, "utf-8")
            self.inputs = [path]

    def run_python(self, options):
        if self.task == "forecasting":
            return self.pipeline(self.inputs[0], **options).to_numpy().tolist()
        return json.loads(
            json.dumps(self.pipeline(self.inputs[0] if self.task == "signals" else self.inputs, **options))
        )

    def run_command(self, options):
        settings = [f"decoding.{key}={json.dumps(value)}" for key, value in options.items()]
        result = run_cli("predict", self.model, *self.inputs, *settings, "--json")
        if result.status:
            raise rnnhub.RnnhubError(result.err)
        rows = [json.loads(line) for line in result.out.splitlines()]
        if self.task == "signals":
            return [{"label": row["predicted_label"], "score": row["predicted_score"]} for row in rows]
        return [list(row.values())[1:] for row in rows] if self.task == "forecasting" else rows

    def run_http(self, options):
        http_defaults = TASKS[self.task].load_class("Handler").default_parameters
        python_defaults = self.pipeline.options_class().model_dump(include=set(http_defaults))
        response = self.post(self.name, self.http_inputs, **python_defaults | options)
        if response.status_code != 200:
            raise rnnhub.RnnhubError(response.json()["error"])
        if self.task == "forecasting":
            (column,) = response.json()["columns"]
            return [list(row) for row in zip(column["forecast"], column["lower"], column["upper"], strict=True)]
        return [response.json()] if isinstance(response.json(), dict) else response.json()


@pytest.fixture(params=TASKS)
def interfaces(request, model_directories, post, tmp_path):
    return Interfaces(request.param, model_directories, post, tmp_path)


def test_options_give_equal_results_in_all_interfaces(interfaces):
    default, neutral = interfaces.run_python({}), NEUTRAL_OPTIONS.get(interfaces.task, {})
    for options in [neutral, *EFFECTIVE_OPTIONS.get(interfaces.task, [])]:
        expected = interfaces.run_python(options)
        assert (expected == default) == (options is neutral), options
        assert interfaces.run_command(options) == expected, options
        assert interfaces.run_http(options) == expected, options


def test_unknown_option_is_rejected_in_all_interfaces(interfaces):
    for run in (interfaces.run_python, interfaces.run_command, interfaces.run_http):
        with pytest.raises(rnnhub.RnnhubError, match="Unknown setting '.*colour'"):
            run({"colour": 1})


@pytest.mark.parametrize("task", TASKS)
def test_handler_accepts_all_options_and_cases_cover_them(task):
    options_class, handler = TASKS[task].load_class("Pipeline").options_class, TASKS[task].load_class("Handler")
    assert issubclass(handler.parameters_class, options_class)
    expected = options_class.model_fields.keys() - {"language_model"}  # which can name a directory
    assert handler.build_parameters_schema()["properties"].keys() & options_class.model_fields == expected
    assert set(NEUTRAL_OPTIONS.get(task, ())).union(*EFFECTIVE_OPTIONS.get(task, ())) == expected


def test_call_without_options_skips_validation(monkeypatch):
    pipeline = rnnhub.pipeline("sentiment-en")
    monkeypatch.setattr(pipeline.options_class, "model_validate", None)
    assert pipeline("Wonderful!")[0]["label"] == "positive"


def test_signals_table_settings_are_call_keywords(model_directories, post, tmp_path):
    (path := tmp_path / "two.csv").write_text(
        make_long_table(*make_ramps(2)).drop(columns="label").to_csv(index=False), "utf-8"
    )
    pipeline, settings = rnnhub.pipeline(model_directories["signals"]), {"id_column": False, "time_column": False}
    expected = pipeline(pipeline.sequences(path, **settings)[0], top_k=2)
    assert pipeline(path, top_k=2, **settings) == expected
    assert post("signals", path.read_text("utf-8"), top_k=2, **settings).json() == expected


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("lm-en", {"max_length": 5000}, "limit is 2,048"),
        ("lm-en", {"stop": ["x"] * 9}, "parameters.stop exceeds the server's limit of 8"),
        ("autoencoder-en", {"num_beams": 17}, "parameters.num_beams exceeds the server's limit of 16"),
        ("forecast-sunspots", {"encoding": "utf-16"}, "not available over HTTP"),
    ],
)
def test_server_limits_apply_to_shared_options(post, name, parameters, message):
    assert message in post(name, "1", **parameters).json()["error"]
