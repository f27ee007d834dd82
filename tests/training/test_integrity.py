"""A corrupt or changed file is detected, and never leads to different weights."""

import os
import shutil

import pytest
import torch

import rnnhub
from rnnhub.training.callbacks.checkpoints import AtomicCheckpointIO
from rnnhub.utils import cache
from tests.corruption import zero_block
from tests.helpers import (
    TINY_SETTINGS,
    edit_json,
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_reviews,
    write_classification_data,
    write_csv,
    write_lines,
)
from tests.processes import assert_same_weights


@pytest.fixture(autouse=True)
def data_cache(tmp_path, monkeypatch):
    """An empty data cache. Compiled kernels are still shared."""
    get_cache_directory = cache.get_cache_directory
    (directory := tmp_path / "cache").mkdir()
    monkeypatch.setattr(
        cache, "get_cache_directory", lambda kind: directory if kind == "data" else get_cache_directory(kind)
    )
    return directory


def run_training(output_directory, **settings):
    recipe = {"task": "classification", "data": {"source": write_classification_data(output_directory.parent, 60)}}
    return rnnhub.train(recipe, output_directory, TINY_SETTINGS | {"trainer.max_epochs": 1} | settings)


@pytest.mark.parametrize("pattern", ["*/*.values", "*/*"])
def test_train_rebuilds_corrupt_data_cache(tmp_path, data_cache, pattern):
    run_training(tmp_path / "first")
    paths = list(data_cache.glob(pattern))
    assert paths
    for path in paths:
        zero_block(path)
    run_training(tmp_path / "second")
    assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_data_replaced_after_hashing_is_not_cached(tmp_path):
    path = write_csv(tmp_path / "reviews.csv", make_reviews(30))
    data = make_data_module("classification", path)
    assert data.fingerprints
    write_csv(path, make_reviews(40))
    with pytest.raises(rnnhub.RnnhubError, match=r"The train data \(reviews.csv\) changed"):
        data.count_rows("train")
    write_csv(path, make_reviews(30))
    assert make_data_module("classification", path).count_rows("train") == 30


@pytest.mark.parametrize("size", [8, 512])
def test_load_checkpoint_detects_zeroed_block_at_any_offset(tmp_path, size):
    path, checkpoint_io = tmp_path / "last.ckpt", AtomicCheckpointIO()
    expected = {"weights": torch.randn(200), "moments": torch.randn(50), "step": 7}
    with torch.utils.serialization.config.patch("save.compute_crc32", False):  # a user's global option
        checkpoint_io.save_checkpoint(expected, path)
    torch.testing.assert_close(checkpoint_io.load_checkpoint(path), expected, rtol=0, atol=0)
    content, messages = path.read_bytes(), []
    for start in range(0, len(content), 8):
        path.write_bytes(content)
        zero_block(path, start, size)
        try:  # a block in the archive's padding changes nothing
            torch.testing.assert_close(checkpoint_io.load_checkpoint(path), expected, rtol=0, atol=0)
        except rnnhub.RnnhubError as error:
            messages.append(str(error))
    assert any("is corrupt. Delete it to start again" in message for message in messages)


def test_stock_lightning_refuses_corrupt_checkpoint(tmp_path):
    source, path = write_classification_data(tmp_path, 30), tmp_path / "last.ckpt"
    module = fit_tiny_module("classification", source, epochs=1)
    with torch.utils.serialization.config.patch("save.compute_crc32", False):
        module.trainer.save_checkpoint(path)
    torch.testing.assert_close(type(module).load_from_checkpoint(path).state_dict(), module.state_dict())
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        module.load_from_checkpoint(path)

    module.trainer.save_checkpoint(path)
    zero_block(path, path.read_bytes().index(module.model.head.weight.detach().numpy().tobytes()), 8)
    with pytest.raises(rnnhub.RnnhubError, match="last.ckpt: its record .* is corrupt"):
        type(module).load_from_checkpoint(path)
    with pytest.raises(rnnhub.RnnhubError, match="last.ckpt: its record .* is corrupt"):
        make_quiet_trainer(max_epochs=2).fit(module, make_data_module("classification", source), ckpt_path=path)


def test_finished_run_reports_corrupt_weights(tmp_path):
    run_training(tmp_path / "out")
    zero_block(tmp_path / "out" / "model.safetensors")
    with pytest.raises(rnnhub.RnnhubError, match="model.safetensors has been edited or corrupted"):
        run_training(tmp_path / "out")


def test_changed_embeddings_file_is_different_run(tmp_path):
    vectors = write_lines(tmp_path / "vectors.txt", ["the 1 2 3", "great 3 1 2", "dull 2 3 1"])
    settings = {"model.embeddings": str(vectors), "model.embedding_size": 2}
    run_training(tmp_path / "out", **settings)
    os.utime(vectors, (0, 0))
    run_training(tmp_path / "out", **settings)
    write_lines(vectors, ["the 1 2 3", "great 3 1 2", "dull 9 9 1"])
    with pytest.raises(rnnhub.RnnhubError, match="the model.embeddings file has changed"):
        run_training(tmp_path / "out", **settings)


def test_changed_base_config_is_different_run(tmp_path):
    base = shutil.copytree(get_tiny_model_directory("classification"), tmp_path / "base")
    arguments = (base, write_classification_data(tmp_path, 30), tmp_path / "out", {"trainer.max_epochs": 1})
    rnnhub.finetune(*arguments)
    edit_json(base / "config.json", lambda config: config["model"]["labels"].reverse())
    with pytest.raises(rnnhub.RnnhubError, match="the base model's config has changed"):
        rnnhub.finetune(*arguments)
