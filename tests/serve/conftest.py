"""One real server on loopback, with the bundled models and additional model directories."""

import json
import shutil
import threading

import httpx2
import pytest
import torch

import rnnhub
from rnnhub.serve.app import create_app
from rnnhub.serve.server import bind_socket, create_server
from rnnhub.tasks import TASKS
from rnnhub.utils.resources import get_bundled_directory
from tests.helpers import get_tiny_model_directory
from tests.serve.clients import MARKUP, UNTRUSTED_CARD, UNTRUSTED_NAME, wait_until


@pytest.fixture(scope="session")
def model_directories(tmp_path_factory):
    """Directories by name: an untrusted model, a bidirectional speech model, and one per task with no bundled model."""
    directory = tmp_path_factory.mktemp("served")
    untrusted_directory = shutil.copytree(
        get_bundled_directory("model_cards") / "sentiment-zh", directory / UNTRUSTED_NAME
    )
    config = json.loads((untrusted_directory / "config.json").read_text("utf-8"))
    config["about"] |= dict.fromkeys(["summary", "language", "example", "license"], MARKUP)
    config["model"]["labels"] = [MARKUP, "__proto__"]
    (untrusted_directory / "config.json").write_text(json.dumps(config), "utf-8")
    (untrusted_directory / "README.md").write_text(UNTRUSTED_CARD, "utf-8")

    causal = rnnhub.from_pretrained("asr-commands-en")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        config = causal.config.replace(bidirectional=True, hidden_size=16, num_layers=1)
        type(causal)(config, causal.tokenizer).save_pretrained(directory / "two-way")
    unbundled = {task: get_tiny_model_directory(task) for task in TASKS if not rnnhub.list_models(task)}
    return {UNTRUSTED_NAME: untrusted_directory, "two-way": directory / "two-way", **unbundled}


@pytest.fixture(scope="session")
def app(model_directories):
    return create_app(model_directories.values(), hosts=["models.test"])


@pytest.fixture(scope="session")
def address(app):
    with bind_socket("127.0.0.1", 0) as listener:
        server, port = create_server(app), listener.getsockname()[1]
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        wait_until(lambda: server.started)
        yield f"http://127.0.0.1:{port}"
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="session")
def http(address):
    limits = httpx2.Limits(max_keepalive_connections=0)  # the server can close an idle connection during reuse
    with httpx2.Client(base_url=address, timeout=120, limits=limits, trust_env=False) as client:
        yield client


@pytest.fixture
def post(http):
    def send_request(name, inputs, stream=None, **parameters):
        body = json.dumps({"inputs": inputs, "parameters": parameters, "stream": stream})
        return http.post(f"/models/{name}", content=body, headers={"content-type": "application/json"})

    return send_request
