"""The server's responses, also through Hugging Face's client, against the pipelines' results."""

import base64
import functools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError, ValidationError

import rnnhub
from rnnhub.serve.app import STATIC_DIRECTORY
from rnnhub.tasks import TASKS
from tests.helpers import encode_wav
from tests.serve.clients import SAMPLES, WAV, connect_websocket, encode_base64, parse_events
from tests.synthetic.numeric import make_long_table, make_ramps

pytestmark = pytest.mark.xdist_group("serve")
MANUAL = (Path(__file__).parents[2] / "docs" / "deployment.md").read_text("utf-8")
ALL_PAGES = "".join(page.read_text("utf-8") for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
load_pipeline = functools.cache(rnnhub.pipeline)


@pytest.fixture
def client(address):
    return lambda name: InferenceClient(f"{address}/models/{name}", token="unused")


def make_approx_rows(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


def test_token_classification_matches_pipeline(client):
    text = "😀 Angela Merkel visited Paris."
    actual = client("ner-en").token_classification(text, aggregation_strategy="simple")
    assert [(item.entity_group, text[item.start : item.end]) for item in actual] == [
        ("PER", "Angela Merkel"),
        ("LOC", "Paris"),
    ]
    assert [item.score for item in actual] == make_approx_rows(item["score"] for item in load_pipeline("ner-en")(text))
    assert [item.word for item in client("ner-en").token_classification(text, ignore_labels=["PER"])] == ["Paris"]


@pytest.mark.parametrize("name", ["sentiment-en", "sentiment-tree-en"])
def test_text_classification_matches_pipeline(client, name):
    actual = client(name).text_classification(text := "A warm, funny and moving film.")
    assert [{"label": item.label, "score": item.score} for item in actual] == make_approx_rows(
        load_pipeline(name)(text, top_k=None)
    )
    assert client(name).text_classification(text, top_k=1) == actual[:1]


def test_translation_matches_pipeline(client):
    text, name = "Ein Mann fährt über eine Brücke.", "translate-de-en"
    assert client(name).translation(text).translation_text == load_pipeline(name)(text)[0]["translation_text"]
    short = client(name).translation(text, src_lang="de", tgt_lang="en", generate_parameters={"max_new_tokens": 2})
    assert short.translation_text == "A man"
    with pytest.raises(BadRequestError, match="one direction"):
        client(name).translation(text, src_lang="en", tgt_lang="de")


@pytest.mark.parametrize("task", ["autoencoding", "embedding"])
def test_feature_extraction_matches_pipeline(client, app, model_directories, task):
    name = next(name for name, model in app.state.models.items() if model.entry.task == task)
    expected = load_pipeline(model_directories.get(name, name)).encode(texts := ["The train leaves at noon.", ""])
    np.testing.assert_allclose(vector := client(name).feature_extraction(texts[0]), expected[0], atol=1e-5)
    assert np.linalg.norm(vector) == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(client(name).feature_extraction(texts, normalize=True), expected, atol=1e-5)


def test_text_generation_matches_pipeline_with_and_without_streaming(client):
    name, options = "lm-shakespeare", {"max_new_tokens": 60, "seed": 3, "temperature": 0.7}
    generate = functools.partial(client(name).text_generation, "What light", **options)
    expected = load_pipeline(name)("What light", return_full_text=False, **options)[0]["generated_text"]
    assert generate() == expected
    assert generate(return_full_text=True) == "What light" + expected
    assert list(generate(stream=True)) == list(expected)
    stop = expected[20:24]
    assert generate(stop=[stop]) == "".join(generate(stop=[stop], stream=True)) == expected.split(stop)[0] + stop
    for stream in (False, True):
        with pytest.raises(ValidationError, match="temperature"):
            generate(temperature=-1, stream=stream)


def test_generation_without_seed_differs_between_requests(post):
    texts = [post("lm-shakespeare", "O", max_new_tokens=100).json()[0]["generated_text"] for _ in range(2)]
    streams = [parse_events(post("lm-shakespeare", "O", stream=True, max_new_tokens=100)) for _ in range(2)]
    assert len({*texts, *(events[-1]["generated_text"] for events in streams)}) == 4


def test_stream_has_full_text_only_in_last_event(post):
    *earlier_events, last = events = parse_events(post("lm-poems-zh", "春江", stream=True, max_new_tokens=9, seed=0))
    assert [event["generated_text"] for event in earlier_events] == [None] * 8
    assert last["generated_text"] == "".join(event["token"]["text"] for event in events)


def test_speech_recognition_matches_pipeline(client, model_directories):
    asr = load_pipeline(model_directories["two-way"])  # untrained, so its transcript is never empty
    expected = asr(WAV, return_timestamps="word")
    assert client("two-way").automatic_speech_recognition(WAV).text == expected["text"] != ""
    timestamped = client("two-way").automatic_speech_recognition(WAV, extra_body={"return_timestamps": True})
    assert [tuple(chunk.timestamp) for chunk in timestamped.chunks] == [
        chunk["timestamp"] for chunk in expected["chunks"]
    ]


@pytest.mark.parametrize("name", ["asr-commands-en", "two-way"])
def test_speech_streams_partial_transcripts_for_file_and_websocket(post, address, model_directories, name):
    samples = (SAMPLES[::2] * 2**15).astype("<i2")
    asr = load_pipeline(model_directories.get(name, name))
    final = asr(file := encode_wav(samples, 8000)) | {"final": True}
    *partials, last = parse_events(post(name, encode_base64(file), stream=True))
    assert (len(partials), last) == (5, final)
    with connect_websocket(address, name) as socket:
        socket.send(json.dumps({"parameters": {"sampling_rate": 8000}}))
        for part in np.split(samples, [4000, 8000]):
            socket.send(part.tobytes())
            partials.append(json.loads(socket.recv()))
        socket.send("end")
        assert json.loads(socket.recv()) == final
    assert not any(partial["final"] for partial in partials)
    if name == "two-way":
        assert partials[-2]["text"] == asr({"raw": samples[:8000], "sampling_rate": 8000})["text"] != final["text"]


def test_forecast_accepts_numbers_and_table(post, http):
    name, months = "forecast-sunspots", pd.date_range("2001-01-01", periods=30, freq="MS", name="month")
    history = pd.DataFrame({"Sunspots": [*range(40, 68), np.nan, 70]}, months)
    expected = load_pipeline(name)(history, steps=2, level=0.8)
    result = post(name, history.to_csv(), steps=2, level=0.8, history=2).json()
    forecast, lower, upper = expected.to_numpy().T.tolist()
    column = {"name": "Sunspots", "forecast": forecast, "lower": lower, "upper": upper}
    assert result["columns"] == [column | {"history": [None, 70]}]
    assert result["history_times"] + result["times"] == ["2003-05-01", "2003-06-01", "2003-07-01", "2003-08-01"]
    assert any("looks back 264 steps" in message for message in result["notices"])
    assert post(name, [*range(40, 68), None, 70], steps=2, level=0.8).json()["columns"] == [column]
    assert http.post(f"/models/{name}", content=history.to_csv()).json()["columns"][0]["forecast"][:2] == forecast


def test_forecast_applies_table_parameters(post):
    name, padding = "forecast-sunspots", " 0" * 150  # so that a line is longer than a cell may be
    names = "".join(f" c{index}" for index in range(150))
    table = f"Observed\r\nSunspots{names}\r\n" + "".join(f"{value}{padding}\r\n" for value in (40, -999, 50))
    response = post(name, table, delimiter=" ", quoted=False, header=2, missing=[-999], columns=["Sunspots"])
    assert response.json().get("columns") == post(name, [40, None, 50]).json()["columns"], response.text


def test_server_accepts_bom_and_crlf_wrapped_base64(post, http):
    bom_response = http.post("/models/forecast-sunspots", content='{"inputs": [40, 50]}'.encode("utf-8-sig"))
    assert bom_response.json() == post("forecast-sunspots", [40, 50]).json()
    wrapped = base64.encodebytes(WAV).decode().replace("\n", "\r\n")
    assert post("two-way", wrapped).json()["text"] == post("two-way", encode_base64(WAV)).json()["text"]


def test_signals_response_matches_pipeline(post, model_directories):
    sequences, labels = make_ramps(2)
    expected = make_approx_rows(load_pipeline(model_directories["signals"])(sequences[0], top_k=None))
    assert post("signals", sequences[0].tolist()).json() == expected
    assert post("signals", make_long_table(sequences[:1], labels[:1]).to_csv(index=False)).json() == expected
    assert (
        "holds 2 sequences" in post("signals", make_long_table(sequences, labels).to_csv(index=False)).json()["error"]
    )


def test_list_input_returns_one_result_per_item(post):
    texts = ["Paris \ud800 and Rome", "", "Bo Lind left."]
    assert [len(actual) for actual in post("ner-en", texts).json()] == [2, 0, 1]
    assert [len(labels) for labels in post("sentiment-en", texts).json()] == [2, 2, 2]
    assert post("translate-de-en", ["Ein Hund.", ""]).json() == load_pipeline("translate-de-en")(["Ein Hund.", ""])
    assert post("ner-en", []).json() == []


@pytest.mark.parametrize("task", TASKS)
def test_widget_example_runs_and_parameters_are_documented(http, post, task):
    name = next(
        model["name"] for model in http.get("/models").json() if model["task"] == task and model["name"].isascii()
    )
    widget = http.get(f"/models/{name}").json()["widget"]
    assert (
        widget["kind"] in re.search(r"(?s)WIDGETS = {(.*?)}", (STATIC_DIRECTORY / "widgets.js").read_text("utf-8"))[1]
    )
    response = post(name, widget.get("example", encode_base64(WAV)), **widget.get("parameters", {}))
    assert response.status_code == 200, response.text

    body = http.get("/openapi.json").json()["paths"]["/models/{name}"]["post"]["requestBody"]
    (schema,) = (item for item in body["content"]["application/json"]["schema"]["anyOf"] if item["title"] == task)
    for key, property_schema in schema["properties"]["parameters"]["properties"].items():
        assert property_schema["description"]
        assert re.search(rf"`(\w+\.)?{key}[`=]", ALL_PAGES), key


def test_documented_client_examples_run(address, capsys):
    for code in re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL):
        exec(code.replace("127.0.0.1:8000", address.removeprefix("http://")), {})
    assert re.search(r'Angela Merkel.*A dog.*"final":true', capsys.readouterr().out, re.DOTALL)
