"""The rows, options and loaders that a user's own DataLoader may bring."""

import functools

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader

import rnnhub
from tests.helpers import make_data_module, make_quiet_trainer, make_reviews, make_sentences, make_tiny_module

ROWS = [{"text": text, "label": label} for text, label in make_reviews(16)]


@pytest.mark.parametrize("convert", [torch.tensor, np.int64])
def test_build_model_reads_scalar_tensors_as_labels(convert):
    module = make_tiny_module("classification")
    module.build_model(rows := [row | {"label": convert(index % 2)} for index, row in enumerate(ROWS)])
    assert module.config.labels == ("0", "1")
    assert module.collate(rows[:2])["labels"].tolist() == [[0], [1]]


def test_collate_reads_arrays_as_lists():
    module, rows = make_tiny_module("tagging"), [{"tokens": words, "tags": tags} for words, tags in make_sentences(8)]
    module.build_model(rows)
    batch = module.collate([{column: np.array(values) for column, values in row.items()} for row in rows])
    expected = module.collate(rows)
    assert batch["inputs"] == expected["inputs"]
    assert batch["tags"].equal(expected["tags"])


def test_build_model_accepts_column_settings():
    module, settings = make_tiny_module("classification"), {"text_column": "a", "label_column": "b"}
    rows = [{"a": row["text"], "b": row["label"], "c": "other"} for row in ROWS]
    module.build_model(rows, **settings)
    assert set(module.config.labels) == {row["label"] for row in ROWS}
    assert functools.partial(module.collate, **settings)(rows)["labels"].equal(module.collate(ROWS)["labels"])
    with pytest.raises(rnnhub.RnnhubError, match="Pass label_column to the DataModule"):
        module.build_model(make_data_module("classification", "unused"), **settings)


def test_fit_scores_each_validation_loader():
    module = make_tiny_module("classification")
    module.build_model(ROWS)
    loaders = [DataLoader(rows, batch_size=4, collate_fn=module.collate) for rows in (ROWS, ROWS[:5], ROWS[5:])]
    trainer = make_quiet_trainer(max_epochs=1, callbacks=[EarlyStopping("val_score", mode="max")])
    trainer.fit(module, loaders[0], loaders[1:])
    for name, loader in zip(["val_loss", "val_loss/dataloader_idx_1"], loaders[1:], strict=True):
        (expected,) = make_quiet_trainer().validate(module, loader, verbose=False)
        assert trainer.callback_metrics[name].item() == pytest.approx(expected["val_loss"])
