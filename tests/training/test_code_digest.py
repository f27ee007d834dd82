"""The code that a data cache key covers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rnnhub
from rnnhub.tasks import TASKS
from rnnhub.training.preprocessing import code_digest
from tests.helpers import TASK_DATA, make_data_module, make_tiny_module

PACKAGE = Path(rnnhub.__file__).parent
# The package is imported afresh for each task, so that each list has only that task's modules.
LIST_IMPORTS = """
import importlib, json, sys
for task in sys.argv[1:]:
    for name in [name for name in sys.modules if name.partition(".")[0] == "rnnhub"]:
        del sys.modules[name]
    importlib.import_module(f"rnnhub.tasks.{task}.data")
    print(json.dumps([module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "rnnhub"]))
"""


def find_covered_files(task):
    return code_digest.find_source_files(make_data_module(task, "unused").get_code_modules())


@pytest.mark.slow
def test_key_covers_every_imported_module():
    result = subprocess.run([sys.executable, "-c", LIST_IMPORTS, *TASKS], capture_output=True, text=True, check=True)
    for task, line in zip(TASKS, result.stdout.splitlines(), strict=True):
        assert set(map(Path, json.loads(line))) <= find_covered_files(task), task


@pytest.mark.parametrize("task", TASKS)
def test_key_covers_every_function_that_encoding_calls(tmp_path, monkeypatch, task):
    """This also finds code that arrives as an object, such as a tokenizer's."""
    module, source = make_tiny_module(task), TASK_DATA[task](tmp_path, 12, 0)
    module.build_model(make_data_module(task, source))
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path / "cache"))
    data, called_files = make_data_module(task, source), set()
    spec = data.create_input_spec(module.model)
    sys.setprofile(lambda frame, event, argument: called_files.add(frame.f_code.co_filename))
    try:
        data.get_dataset("train", spec)
    finally:
        sys.setprofile(None)
    called = {path for path in map(Path, called_files) if path.is_relative_to(PACKAGE)}
    assert PACKAGE / "tasks" / task / "data.py" in called
    assert called <= find_covered_files(task)


@pytest.mark.parametrize("task", TASKS)
def test_key_excludes_model_code(task):
    transfer_files = {PACKAGE / "kernels" / name for name in ("__init__.py", "transfer.py")}  # for moving batches
    packages = {path.relative_to(PACKAGE).parts[0] for path in find_covered_files(task) - transfer_files}
    assert packages.isdisjoint({"models", "nn", "kernels", "workflows", "serve", "cli"})


def test_digest_changes_only_with_imported_code(tmp_path, monkeypatch):
    shutil.copytree(PACKAGE, tmp_path / "rnnhub", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code_digest, "_ROOT_DIRECTORY", tmp_path)

    def edit_and_hash(name):
        with (tmp_path / "rnnhub" / name).open("a") as file:
            file.write("# edited\n")
        return code_digest.compute_code_digest.__wrapped__(frozenset(["rnnhub.tasks.classification.data"]))

    digest = edit_and_hash("tasks/classification/model.py")
    assert edit_and_hash("training/module.py") == digest
    assert edit_and_hash("data/columns.py") != digest
