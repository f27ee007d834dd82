"""Concurrent requests: batching, error isolation, overload, and slow or disconnected clients."""

import itertools
import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

import rnnhub
from rnnhub.serve import limits
from tests.processes import posix_only, start_process, wait_for_process
from tests.serve.clients import begin_request, read_status, wait_until

pytestmark = pytest.mark.xdist_group("serve")
MODEL_NAME = "sentiment-tree-en"


class BlockingPredictor:
    """A `predict_batch` wrapper that records each batch and blocks until released, so that requests queue up."""

    def __init__(self, model, post, pool):
        self.model, self.post, self.pool, self.batches, self.released = model, post, pool, [], threading.Event()
        self.original_predict_batch = model.load_handler().predict_batch

    def predict_batch(self, items, parameters):
        self.batches.append(items)
        assert self.released.wait(60)
        if "fault" in items:
            raise BaseException("a private detail")
        return self.original_predict_batch(items, parameters)

    def enqueue_request(self, inputs, **parameters):
        previous_count = len(self.model.worker.queue)
        future = self.pool.submit(self.post, MODEL_NAME, inputs, **parameters)
        wait_until(lambda: len(self.model.worker.queue) > previous_count)
        return future


@pytest.fixture
def predictor(app, post, monkeypatch):
    with ThreadPoolExecutor(16) as pool:
        predictor = BlockingPredictor(app.state.models[MODEL_NAME], post, pool)
        monkeypatch.setattr(predictor.model.load_handler(), "predict_batch", predictor.predict_batch)
        pool.submit(post, MODEL_NAME, "first")
        wait_until(lambda: predictor.batches)
        yield predictor
        predictor.released.set()


def test_queued_requests_with_equal_parameters_form_one_batch(predictor):
    single, other, multiple = (
        predictor.enqueue_request("A fine film."),
        predictor.enqueue_request("Dull.", top_k=1),
        predictor.enqueue_request(["Awful.", "Superb!"]),
    )
    predictor.released.set()
    assert len(other.result().json()[0]) == 1
    assert predictor.batches == [["first"], ["A fine film.", "Awful.", "Superb!"], ["Dull."]]
    expected = rnnhub.pipeline(MODEL_NAME)(predictor.batches[1], top_k=None)
    for actual, labels in zip(single.result().json() + multiple.result().json(), expected, strict=True):
        assert actual == [pytest.approx(label, abs=1e-5) for label in labels]


def test_failed_request_does_not_affect_its_batch(predictor, caplog):
    futures = [
        predictor.enqueue_request(text, bracketed=True) for text in ["(3 good)", "(2 (3 open", "fault", "(1 bad)"]
    ]
    predictor.released.set()
    responses = [future.result() for future in futures]
    assert len(predictor.batches[1]) == 4
    assert [response.status_code for response in responses] == [200, 400, 500, 200]
    assert "Input 0" in responses[1].text  # the index within its own request
    assert "a private detail" in caplog.text
    assert "a private detail" not in responses[2].text


@pytest.mark.parametrize(
    ("limit", "text"), [("MAX_QUEUED_REQUESTS", "Fine."), ("MAX_QUEUED_COST", " " * 9000)], ids=len
)
def test_overload_returns_503_without_affecting_other_models(predictor, post, http, monkeypatch, limit, text):
    monkeypatch.setattr(limits, limit, 2)
    futures = [predictor.enqueue_request(text), predictor.enqueue_request(text)]
    rejected = post(MODEL_NAME, text)
    assert (rejected.status_code, rejected.headers["retry-after"]) == (503, "1")
    assert http.get("/health").json()["waiting"] == 2
    assert post("ner-en", "Paris").status_code == 200
    predictor.released.set()
    assert [future.result().status_code for future in futures] == [200, 200]
    assert len(predictor.batches) == (2 if limit == "MAX_QUEUED_REQUESTS" else 3)  # batch cost is bounded too


def test_disconnected_request_never_runs(predictor, address, post):
    with begin_request(address, MODEL_NAME, b'{"inputs": "gone"}'):
        wait_until(lambda: predictor.model.worker.queue)
    wait_until(lambda: not predictor.model.worker.queue)
    predictor.released.set()
    post(MODEL_NAME, "next")
    assert predictor.batches == [["first"], ["next"]]


def test_slow_uploads_do_not_block_and_time_out(address, post, monkeypatch):
    monkeypatch.setattr(limits, "MAX_QUEUED_REQUESTS", 2)
    stalled = [begin_request(address, "ner-en", b'{"inp', length=100) for _ in range(20)]
    assert post("ner-en", "Paris").status_code == 200
    monkeypatch.setattr(limits, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with begin_request(address, "ner-en", b'{"inp', length=100) as connection:
        assert read_status(connection) == 408
    for connection in stalled:
        connection.close()


def test_reserved_bytes_are_bounded_across_requests(address, post, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESERVED_BYTES", 10_000)
    with begin_request(address, "ner-en", b" " * 9000, length=9999):
        assert post("ner-en", "").status_code == 200  # by then the earlier bytes have been read
        assert post("ner-en", " " * 1000).status_code == 503
    wait_until(lambda: post("ner-en", " " * 1000).status_code == 200)


@pytest.fixture
def infinite_stream(app, address, monkeypatch):
    """A function that begins a request of 9,000 bytes with an infinite response stream."""
    events = itertools.repeat({"filler": "x" * 100_000})
    monkeypatch.setattr(
        app.state.models["lm-shakespeare"].load_handler(), "stream_events", lambda item, parameters: events
    )
    return lambda: begin_request(address, "lm-shakespeare", b'{"inputs": "", "stream": true}'.ljust(9000))


def test_stream_applies_backpressure_and_ends_on_disconnect(app, post, infinite_stream, monkeypatch):
    def is_worker_idle():
        previous_count = (worker := app.state.models["lm-shakespeare"].worker).job_count
        assert post("lm-shakespeare", "O", max_new_tokens=1).status_code == 200
        return worker.job_count == previous_count + 1

    monkeypatch.setattr(limits, "MAX_RESERVED_BYTES", 10_000)
    with infinite_stream() as connection:
        assert read_status(connection) == 200
        wait_until(is_worker_idle, 20)
        assert post("ner-en", " " * 1000).status_code == 503  # its body still counts
    wait_until(lambda: post("ner-en", " " * 1000).status_code == 200)


def test_unread_stream_times_out(post, infinite_stream, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESERVED_BYTES", 10_000)
    monkeypatch.setattr(limits, "STREAM_TIMEOUT_SECONDS", 0.1)
    with infinite_stream() as connection:
        assert read_status(connection) == 200
        wait_until(lambda: post("ner-en", " " * 1000).status_code == 200)


@pytest.mark.slow
@posix_only
def test_serve_command_listens_on_loopback_and_exits_cleanly():
    process = start_process(sys.executable, "-m", "rnnhub", "serve", "--port", 0)
    try:
        (address,) = re.findall(r"http://127\.0\.0\.1:\d+", process.stderr.readline())
        response = httpx2.post(f"{address}/models/ner-en", json={"inputs": "In Paris."}, timeout=200, trust_env=False)
        assert response.json()[0]["word"] == "Paris"
    finally:
        process.send_signal(signal.SIGINT)
        result = wait_for_process(process)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
