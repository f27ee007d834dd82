"""The CSV logs, the learning curve, and Weights & Biases through its real client, offline."""

import getpass
import json
import re
import select
import socket
import sys
import xml.etree.ElementTree as ET

import pytest
import yaml

from rnnhub.tasks import TASKS
from rnnhub.training.learning_curve import draw_learning_curve, read_metrics
from rnnhub.utils.resources import get_bundled_directory
from rnnhub.workflows.plan import build_plan
from tests.helpers import TASK_DATA, run_cli
from tests.processes import FAULTY_COMMAND, TESTS_DIRECTORY, assert_succeeded, posix_only, run_process, write_recipe
from tests.synthetic.numeric import NUMERIC_TASKS

pytestmark = pytest.mark.slow

LOGGED = {"train_loss", "val_loss", "val_score", "grad_norm", "tokens_per_second", "lr"}
SWEEP = get_bundled_directory("recipes") / "clusters" / "sweep.yaml"


@pytest.mark.parametrize("task", TASKS)
def test_default_logger_writes_csv_and_learning_curve(tmp_path, task):
    recipe = write_recipe(tmp_path, task, TASK_DATA[task](tmp_path, 100, 0))
    assert run_cli("train", *recipe, "--out", tmp_path / "out").status == 0
    run_directory = tmp_path / "out" / "rnnhub-run"
    series = read_metrics(run_directory / "logs")
    assert {name: list(series[name]) for name in LOGGED} == {name: [11, 23, 35] for name in LOGGED}
    assert series["val_loss"][35] < series["val_loss"][11]
    lines = ET.parse(run_directory / "learning-curve.svg").findall(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [3, 3, 3]
    assert not list(run_directory.glob("wandb*"))


def test_learning_curve_merges_versions_and_ignores_truncated_line(tmp_path):
    for version, rows in {2: "1,9\n2,8\n3,7\n4,", 10: "3,5\n4,4\n5,nan\n"}.items():
        (tmp_path / f"version_{version}").mkdir()
        (tmp_path / f"version_{version}" / "metrics.csv").write_text(f"step,train_loss\n{rows}")
    series = read_metrics(tmp_path)
    assert series["train_loss"] == {1: 9, 2: 8, 3: 5, 4: 4}
    heights = re.findall(r'cy="([\d.]+)"', draw_learning_curve(series, "f1"))
    assert len(heights) == 4
    assert heights == sorted(heights, key=float)  # SVG y increases as the loss decreases


def iter_wandb_records(output_directory):
    """Yield the records that the client stored for upload. Its file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(output_directory.glob("rnnhub-run/wandb/offline-run-*/*.wandb")):
        data, position, pending = path.read_bytes(), 7, b""
        while position + 7 <= len(data):
            if (block_remainder := -position % 32768) and block_remainder < 7:
                position += block_remainder
                continue
            size, record_type = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
            pending, position = pending + data[position + 7 : position + 7 + size], position + 7 + size
            if record_type in (1, 4):  # a full record, or its last fragment
                yield Record.FromString(pending)
                pending = b""


def decode_items(updates):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in updates}


@pytest.fixture
def offline_variables(tmp_path):
    """Environment variables that exclude the user's API key and settings."""
    directories = dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], tmp_path / "wandb-home")
    return directories | {"NETRC": tmp_path / "no-netrc", "WANDB_API_KEY": "", "WANDB_MODE": "offline"}


@posix_only
@pytest.mark.parametrize(
    ("task", "rank_count"),
    [
        ("tagging", 1),
        *(pytest.param(task, 2, marks=pytest.mark.exhaustive) for task in TASKS if task != "tagging"),
    ],
)
def test_wandb_records_config_metrics_samples_and_model(tmp_path, offline_variables, task, rank_count):
    recipe = write_recipe(tmp_path, task, TASK_DATA[task](tmp_path, 100, 0), logger="wandb", log_samples=32)
    assert_succeeded(
        run_process(
            "rnnhub", "train", *recipe, f"trainer.devices={rank_count}", "--out", tmp_path / "out", **offline_variables
        )
    )
    records = list(iter_wandb_records(tmp_path / "out"))

    (run_record,) = [record.run for record in records if record.HasField("run")]  # one run, however many ranks
    assert (run_record.project, run_record.display_name) == ("rnnhub", "out")
    config = decode_items(run_record.config.update)
    assert (config["task"], config["model.hidden_size"], config["optim.lr"]) == (task, 16, 0.03)
    assert str(tmp_path) not in json.dumps(config)

    history = [decode_items(record.history.item) for record in records if record.HasField("history")]
    for name, values in read_metrics(tmp_path / "out" / "rnnhub-run" / "logs").items():
        if name in LOGGED:
            assert [row[name] for row in history if name in row] == pytest.approx(list(values.values()))
    assert {key for row in history for key in row} >= LOGGED

    (table,) = (tmp_path / "out").glob("rnnhub-run/wandb/offline-run-*/files/media/table/*.json")
    samples = json.loads(table.read_text("utf-8"))
    assert samples["columns"][:2] == [TASKS[task].load_class("Model").input_modality, "truth"]
    assert len(samples["data"]) == 10 + (task == "autoencoding")  # its holdout includes a duplicate text

    (model,) = [record.artifact for record in records if record.artifact.type == "model"]
    names = {"README.md", "config.json", "model.safetensors", *["tokenizer.json"] * (task not in NUMERIC_TASKS)}
    assert {entry.path for entry in model.manifest.contents} == names


@posix_only
def test_wandb_records_no_machine_details_or_texts(tmp_path, offline_variables):
    remote = "https://git.example.invalid/private-project.git"
    assert_succeeded(run_process("git", "init", cwd=tmp_path))
    assert_succeeded(run_process("git", "remote", "add", "origin", remote, cwd=tmp_path))
    data, vectors = TASK_DATA["classification"](tmp_path, 100, 0), tmp_path / "vectors.txt"
    vectors.write_text("great 1 0\nawful 0 1\n")
    recipe = write_recipe(tmp_path, "classification", data, logger="wandb", **{"model.embeddings": vectors})
    command = (sys.executable, "-m", "rnnhub", "train", *recipe, "--out", tmp_path / "out")
    assert_succeeded(run_process(*command, cwd=tmp_path, **offline_variables))

    records, contents = list(iter_wandb_records(tmp_path / "out")), []
    for record in records:
        for entry in record.artifact.manifest.contents:
            contents.append((tmp_path / "out" / entry.path).read_bytes())
            entry.ClearField("local_path")  # where `wandb sync` reads the file; it is not in the uploaded manifest
    assert len(contents) == 4
    assert list((tmp_path / "out").glob("rnnhub-run/wandb/offline-run-*/files/**/*.*")) == []
    metadata = "".join(map(str, records))
    for value in (socket.gethostname(), getpass.getuser()):
        assert not re.search(rf'["/]{re.escape(value)}\b', metadata)
    texts = [line.rpartition(",")[0] for line in data.read_text("utf-8").splitlines()[1:]]
    for value in (remote, str(tmp_path), str(TESTS_DIRECTORY.parent), sys.prefix, *texts):
        assert not any(value.encode() in content for content in [metadata.encode(), *contents])
    record_types = {record.WhichOneof("record_type") for record in records}
    assert record_types <= {"header", "run", "config", "telemetry", "metric", "history", "summary", "artifact", "exit"}


@posix_only
def test_wandb_without_key_logs_offline_and_keeps_id_on_resume(tmp_path, offline_variables):
    recipe = write_recipe(tmp_path, "tagging", TASK_DATA["tagging"](tmp_path, 100, 0), logger="wandb")
    command, online = (
        (*FAULTY_COMMAND, "train", *recipe, "--out", tmp_path / "out"),
        offline_variables | {"WANDB_MODE": "online"},
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        online["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.getsockname()[1]}"
        interrupted = run_process(*command, FAULT="SIGTERM 15", **online)
        (run_directory,) = (tmp_path / "out").glob("rnnhub-run/wandb/offline-run-*")
        assert "logging offline" in interrupted.stderr
        assert f"To upload this run: wandb sync {run_directory}\n" in interrupted.stderr
        assert_succeeded(run_process(*command, **online))
        assert select.select([server], [], [], 0)[0] == []  # no connection was made
    first, second = [record.run for record in iter_wandb_records(tmp_path / "out") if record.HasField("run")]
    assert (second.run_id, second.resume) == (first.run_id, True)


def test_sweep_values_are_valid_settings():
    for key, choices in yaml.safe_load(SWEEP.read_text())["parameters"].items():
        for value in choices.get("values") or (choices["min"], choices["max"]):
            module = build_plan("slots-en", {key: value}).module
            assert getattr(module.optim if key.startswith("optim") else module.config, key.partition(".")[2]) == value


@posix_only
def test_sweep_command_runs_with_wandb_arguments(tmp_path, offline_variables):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

    sweep = yaml.safe_load(SWEEP.read_text())
    parameters = {
        key: {"value": choices.get("values", [choices.get("max")])[0]} for key, choices in sweep["parameters"].items()
    }
    overrides = [
        f"data.source={TASK_DATA['tagging'](tmp_path, 60, 0)}",
        "model.embeddings=null",
        "trainer.max_epochs=1",
    ]
    *command, macro = create_sweep_command(sweep["command"])
    arguments = create_sweep_command_args({"args": parameters})[macro.strip("${}")]
    assert_succeeded(
        run_process(*command, *arguments, *overrides, cwd=tmp_path, WANDB_RUN_ID="trial1", **offline_variables)
    )
    output_directory = tmp_path / "sweeps" / "trial1"
    assert json.loads((output_directory / "config.json").read_text())["model"]["hidden_size"] == 64
    assert sweep["metric"]["name"] in {
        key for record in iter_wandb_records(output_directory) for key in decode_items(record.history.item)
    }
