"""Prediction, scoring, saving, export and inspection with a model that is training."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

import rnnhub
from rnnhub.decoding.ctc.contexts import ContextCache
from rnnhub.tasks import TASKS
from tests.helpers import (
    TASK_DATA,
    get_tiny_model_directory,
    make_data_module,
    make_inputs,
    make_quiet_trainer,
    make_tiny_module,
)

TEXTS = ["we saw Oslo today", "the old cat"]


def load_training_module(task):
    """In training mode with dropout, except for one submodule."""
    module = TASKS[task].load_class("Module").from_pretrained(get_tiny_model_directory(task), dropout=0.5).train()
    next(module.model.children()).training = False
    return module


def get_modes(model):
    return {name: module.training for name, module in model.named_modules()}


def capture_state(model):
    flags = {name: parameter.requires_grad for name, parameter in model.named_parameters()}
    return copy.deepcopy(model.state_dict()), get_modes(model), flags, torch.get_rng_state()


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def train_weights(task, source, callbacks=(), precision="32-true"):
    torch.manual_seed(0)
    module = make_tiny_module(task, dropout=0.3)
    trainer = make_quiet_trainer(max_epochs=2, callbacks=list(callbacks), precision=precision, num_sanity_val_steps=0)
    trainer.fit(module, make_data_module(task, source))
    return module.model.state_dict()


@pytest.mark.parametrize("task", TASKS)
def test_pipeline_predicts_in_evaluation_mode_and_preserves_state(task):
    model, inputs = load_training_module(task).model, make_inputs(task, TEXTS)
    expected, state = rnnhub.pipeline(copy.deepcopy(model).eval())(inputs), capture_state(model)
    predict = rnnhub.pipeline(model)
    assert repr(predict(inputs)) == repr(expected)
    assert_identical(capture_state(model), state)
    predict.model.eval().train()
    assert repr(predict(inputs)) == repr(expected)
    assert all(get_modes(model).values())


def test_pipeline_restores_modes_after_error():
    model = load_training_module("tagging").model
    modes = get_modes(model)
    model.encoder.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rnnhub.pipeline(model)(TEXTS)
    assert get_modes(model) == modes


def test_pipeline_restores_modes_between_stream_items():
    model = load_training_module("language_modeling").model.eval()
    model.encoder.rnn.register_forward_hook(lambda *_: None)  # disables the recorded step, which ignores the mode
    generate = rnnhub.pipeline(model)
    expected, pieces = list(generate.stream("we", max_new_tokens=12)), []
    for piece in generate.stream("we", max_new_tokens=12):
        assert model.encoder.training == bool(pieces)
        pieces.append(piece)
        model.train()
    assert pieces == expected
    assert len(pieces) > 1


def test_pipeline_shares_training_model_between_threads():
    model = load_training_module("classification").model
    expected, modes = rnnhub.pipeline(copy.deepcopy(model).eval())(TEXTS[0]), get_modes(model)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: rnnhub.pipeline(model)(text), TEXTS[:1] * 100)) == [expected] * 100
    assert get_modes(model) == modes


def test_pipeline_runs_threads_concurrently_in_evaluation_mode():
    predict, barrier = rnnhub.pipeline(get_tiny_model_directory("classification")), threading.Barrier(2, timeout=60)
    arrivals = []
    predict.model.encoder.register_forward_hook(lambda *_: arrivals.append(barrier.wait()))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(predict, TEXTS))
    assert sorted(arrivals) == [0, 1]


def test_pipeline_copies_model_for_another_device(monkeypatch):
    model, zeros = load_training_module("classification").model, torch.zeros
    # The meta device substitutes for a GPU, except that a value cannot be read from it.
    monkeypatch.setattr(torch.Tensor, "item", lambda _: zeros(1).tolist()[0])
    predict = rnnhub.pipeline(model, device="meta")
    assert (predict.model.head.weight.device.type, model.head.weight.device.type) == ("meta", "cpu")
    assert rnnhub.pipeline(model, device="cpu").model is model


@pytest.mark.parametrize("task", TASKS)
def test_callbacks_do_not_change_training(tmp_path, task):
    source, inputs = TASK_DATA[task](tmp_path, 40, 0), make_inputs(task, TEXTS)
    other_data = make_data_module(task, {"test": TASK_DATA[task](tmp_path, 20, 1)})

    def use_model(trainer, module, *_):
        state = capture_state(module.model)
        rnnhub.pipeline(module.model)(inputs)
        module.score(other_data, "test")
        assert_identical(capture_state(module.model), state)

    hooks = "on_train_start", "on_before_backward", "on_validation_batch_end"
    callback = LambdaCallback(**dict.fromkeys(hooks, use_model))
    assert_identical(train_weights(task, source, [callback]), train_weights(task, source))


def test_pipeline_in_background_thread_does_not_change_training(tmp_path):
    source, stop = TASK_DATA["classification"](tmp_path, 80, 0), threading.Event()
    dropout_modes, futures = [], []

    def predict_until_stopped(model):
        while not stop.is_set():
            rnnhub.pipeline(model)(TEXTS)

    def record_mode(encoder, _):
        if torch.is_grad_enabled():
            dropout_modes.append(encoder.training)

    def start_thread(trainer, module):
        module.model.encoder.register_forward_pre_hook(record_mode)
        futures.append(pool.submit(predict_until_stopped, module.model))

    with ThreadPoolExecutor(1) as pool:
        try:
            train_weights("classification", source, [LambdaCallback(on_train_start=start_thread)])
        finally:
            stop.set()
    futures[0].result()
    assert len(dropout_modes) >= 10
    assert all(dropout_modes)


@pytest.mark.parametrize("task", ["classification", "language_modeling"])
def test_prediction_under_autocast_leaves_gradients_intact(tmp_path, task):
    module, data = load_training_module(task), make_data_module(task, TASK_DATA[task](tmp_path, 20, 0))
    batch = next(iter(data.create_loader("train", module.model, training=True)))
    with torch.autocast("cpu", torch.bfloat16):
        rnnhub.pipeline(module.model, precision="bfloat16")(TEXTS)
        module.score(data, "train")
        module.compute_loss(batch).backward()
    assert [name for name, parameter in module.named_parameters() if parameter.grad is None] == []


def test_saving_export_and_inspection_preserve_state(tmp_path):
    module = load_training_module("classification")
    state = capture_state(module.model)
    operations = [
        lambda: module.save_pretrained(tmp_path / "saved"),
        lambda: rnnhub.export(module.model, tmp_path / "exported"),
        lambda: rnnhub.inspection.gates(module.model, TEXTS[0]),
    ]
    for operation in operations:
        operation()
        assert_identical(capture_state(module.model), state)


def test_ctc_contexts_use_language_model_in_evaluation_mode():
    model = load_training_module("language_modeling").model
    expected, modes = ContextCache(copy.deepcopy(model).eval()).start.log_probs, get_modes(model)
    assert_identical(ContextCache(model).start.log_probs, expected)
    assert get_modes(model) == modes
