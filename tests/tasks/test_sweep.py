"""Every task trains with every cell and option, under a standard Lightning Trainer."""

from typing import get_args

import pytest
import torch

import rnnhub
from rnnhub.nn.cells import list_cells
from rnnhub.nn.pooling import PoolingType
from rnnhub.tasks import TASKS
from tests.helpers import TASK_DATA, TEXT_TASKS, make_data_module, make_inputs, make_quiet_trainer, make_tiny_module
from tests.synthetic.numeric import to_comparable

TEXTS = ["we saw Ada near New York .", "", "a lovely old Ж"]
CELLS = [{"cell": cell} for cell in list_cells()]
TEXT_SETTINGS = [
    {"embedding_size": "one-hot"},
    {"tokenizer": "word", "lowercase": True, "bidirectional": False},
    {"tokenizer": "character", "optimizer": "sgd", "lr": 0.3},
    {"norm": "layer", "dropout": 0.1, "embedding_dropout": 0.1, "weight_dropout": 0.1},
]
BATCH_NORM = {"norm": "batch", "norm_position": "input", "num_layers": 2}
TASK_SETTINGS = {
    "tagging": [
        BATCH_NORM,
        {"crf": False},
        {"cell": "jordan", "feed_back_tags": True},
        {"cell": "jordan", "feed_back_tags": True, "crf": False, "num_layers": 2, "bidirectional": False},
    ],
    "classification": [
        BATCH_NORM,
        *({"pooling": pooling} for pooling in get_args(PoolingType)),
        *({"segments": 3, "pooling": pooling, "document_pooling": pooling} for pooling in get_args(PoolingType)),
        *({"segments": "sentences"} | settings for settings in [BATCH_NORM, {"cell": "jordan"}, *TEXT_SETTINGS]),
    ],
    "embedding": [
        BATCH_NORM,
        {"lowercase": True, "case_marks": True},
        *({"pooling": pooling} for pooling in ("last", "max", "attention")),
    ],
    "language_modeling": [
        {"tie_weights": False},
        {"embedding_size": 8, "num_layers": 2, "norm": "layer", "norm_position": "input"},
        {"activation_penalty": 0.2, "temporal_penalty": 0.1, "label_smoothing": 0.1},
    ],
    "translation": [
        BATCH_NORM,
        *({"attention": kind, "attention_heads": 1} for kind in ("none", "additive", "dot")),
        {"attention": "none", "cell": "jordan", "decoder_layers": 1},
        {"tie_weights": False, "teacher_forcing": 0.5, "attention": "additive"},
        {"decoder_size": 24, "decoder_layers": 3, "feedforward_size": 8, "num_layers": 2},
    ],
    "autoencoding": [
        BATCH_NORM,
        *({"pooling": pooling} for pooling in ("max", "mean", "attention")),
        {"drop_tokens": 0.1, "swap_tokens": 0.1, "mask_tokens": 0.1, "teacher_forcing": 0.5},
        {"vector_size": 8, "decoder_size": 24, "decoder_layers": 2, "feedforward_size": 8, "tie_weights": False},
    ],
    "signals": [{"segments": 3}, *({"pooling": pooling, "num_layers": 2} for pooling in get_args(PoolingType))],
    "forecasting": [
        *(
            {"kind": kind, "horizon": 5, "joint": joint}
            for kind in ("rnn", "linear", "mlp", "latent")
            for joint in (False, True)
        ),
        {"centre": "mean", "loss": "mse", "num_layers": 2, "segment": 3},
        {"centre": "last", "segment": 1},
    ],
    "speech": [
        {"bidirectional": False, "lookahead": 2, "stride": 2, "mel_bins": 19},
        {"num_layers": 1, "stride": 1},
        {"intermediate_weight": 0, "dropout": 0.1, "weight_dropout": 0.1, "locked_dropout": True},
    ],
    "trees": [
        BATCH_NORM,
        {"composition": "tanh", "root_weight": 3},
        {"composition": "child-sum", "node_size": 24},
        {"leaf_context": False, "embedding_size": "one-hot"},
    ],
}
CASES = [(task, settings) for task in TASKS for settings in TEXT_SETTINGS * (task in TEXT_TASKS) + TASK_SETTINGS[task]]
# Outside `make test-full`, each cell runs on one task, and each task on two cells.
CASES += [
    pytest.param(
        task, cell, marks=[] if task == "tagging" or cell["cell"] in ("lstm", "jordan") else pytest.mark.exhaustive
    )
    for task in TASKS
    for cell in CELLS
]


@pytest.mark.parametrize(("task", "settings"), CASES, ids=str)
def test_model_trains_and_reloads(tmp_path, task, settings):
    if task == "embedding" and settings.get("tokenizer") == "character":  # mean pooling dilutes the cue word
        settings = settings | {"pooling": "max"}
    module, data = make_tiny_module(task, **settings), make_data_module(task, TASK_DATA[task](tmp_path, 120, 0))
    module.build_model(data)
    before = module.score(data, "train")["loss"]
    make_quiet_trainer(max_epochs=6).fit(module, data)
    assert module.score(data, "train")["loss"] < 0.7 * before

    module.save_pretrained(tmp_path / "model")
    inputs = make_inputs(task, TEXTS)
    assert to_comparable(rnnhub.pipeline(tmp_path / "model")(inputs)) == to_comparable(
        rnnhub.pipeline(module.model)(inputs)
    )

    # A rank's shard of a batch may be empty. Every parameter must still get a gradient, or DDP would hang.
    module.zero_grad()
    module.train().compute_loss(
        next(iter(data.create_loader("train", module.model, training=True, rank=99, world_size=100)))
    ).backward()
    assert all(torch.equal(weight.grad, torch.zeros_like(weight)) for weight in module.parameters())


@pytest.mark.parametrize("task", TASKS)
def test_checkpoint_loads_without_data(tmp_path, task):
    module, trainer, path = (
        make_tiny_module(task, cell="gru"),
        make_quiet_trainer(max_epochs=2),
        TASK_DATA[task](tmp_path, 60, 0),
    )
    trainer.fit(module, make_data_module(task, path))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    path.unlink()
    loaded = type(module).load_from_checkpoint(tmp_path / "last.ckpt")
    inputs = make_inputs(task, TEXTS)
    assert to_comparable(rnnhub.pipeline(loaded.model)(inputs)) == to_comparable(rnnhub.pipeline(module.model)(inputs))


@pytest.mark.parametrize("task", TASKS)
def test_trainer_test_matches_evaluate(tmp_path, task):
    module, trainer, test = (
        make_tiny_module(task, lr=0.01),
        make_quiet_trainer(max_epochs=1),
        TASK_DATA[task](tmp_path, 40, 1),
    )
    data = make_data_module(task, TASK_DATA[task](tmp_path, 60, 0), test=test)
    trainer.fit(module, data)
    module.save_pretrained(tmp_path / "model")
    (logged,), report = trainer.test(module, data, verbose=False), rnnhub.evaluate(tmp_path / "model", test)
    assert logged == pytest.approx({f"test_{name}": report[name] for name in [*module.get_primary_metrics(), "loss"]})


@pytest.mark.parametrize("task", TASKS)
def test_module_reports_missing_model_and_mismatched_data(tmp_path, task):
    other = next(name for name in TASKS if name != task)
    with pytest.raises(rnnhub.RnnhubError, match="has no model yet"):
        make_tiny_module(task).save_pretrained(tmp_path)
    with pytest.raises(rnnhub.RnnhubError, match="cannot train on a"):
        make_quiet_trainer().fit(make_tiny_module(task), make_data_module(other, TASK_DATA[other](tmp_path, 20, 0)))
