"""Changes that the user makes to a pretrained module survive its adaptation to the data."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import rnnhub
from rnnhub.nn.recurrent import RecurrentStack
from rnnhub.tasks import TASKS
from tests.helpers import (
    CUES,
    ENTITIES,
    TASK_DATA,
    encode_wav,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_reviews,
    make_sentences,
    synthesize_speech,
    write_conll,
    write_csv,
    write_speech,
)

OPTIMIZER_SETTINGS = {"lr": 0.03, "weight_decay": 0.5, "embedding_decay": 0.5, "average_from_epoch": 1}
TASKS_AND_BASES = [*((task, task) for task in TASKS), *((t, base) for t in TASKS for base in TASKS[t].base_tasks)]


def load_module(task, base=None, **settings):
    return (
        TASKS[task]
        .load_class("Module")
        .from_pretrained(get_tiny_model_directory(base or task), **OPTIMIZER_SETTINGS | settings)
    )


def create_data(task, directory):
    """For a classifier or a tagger, with one new label that sorts first, and a new character."""
    if task == "classification":
        return make_data_module(task, write_csv(directory / "new.csv", make_reviews(80, 1, CUES | {"angry": ["жук"]})))
    if task == "tagging":
        return make_data_module(
            task, write_conll(directory / "new.conll", make_sentences(80, 1, ENTITIES | {"BUG": ["жук"]}))
        )
    return make_data_module(task, TASK_DATA[task](directory, 40, 1))


def copy_parameters(module):
    return {name: parameter.detach().clone() for name, parameter in module.model.named_parameters()}


def find_changed_parameters(module, previous):
    """Appended rows do not count."""
    current = copy_parameters(module)
    return {name for name, old in previous.items() if not current[name][tuple(map(slice, old.shape))].equal(old)}


@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_fit_trains_only_new_head_of_frozen_base_model(task):
    module = TASKS[task].load_class("Module").from_pretrained("base-en", **OPTIMIZER_SETTINGS).requires_grad_(False)
    data = make_data_module(task, {"classification": "sample-tickets", "tagging": "sample-orders"}[task])
    trainer = make_quiet_trainer(max_epochs=1)
    trainer.fit(module, data)
    for name, expected in rnnhub.from_pretrained("base-en").encoder.state_dict().items():
        assert module.model.encoder.state_dict()[name][: len(expected)].equal(expected), name
    trainable = {name.partition(".")[0] for name, p in module.model.named_parameters() if p.requires_grad}
    assert trainable == {"classification": {"head"}, "tagging": {"head", "crf"}}[task]


@pytest.mark.parametrize(("task", "base"), TASKS_AND_BASES)
def test_fit_preserves_frozen_and_edited_weights_and_hooks(tmp_path, task, base):
    module, calls = load_module(task, base), []
    layer_name, layer = next((n, m) for n, m in module.model.named_modules() if isinstance(m, RecurrentStack))
    layer.requires_grad_(False).eval().bias_ih_l0.fill_(0.125)
    layer.weight_dropout = 0.375
    layer.register_forward_hook(lambda *_: calls.append("forward"))
    parameter = next(p for p in module.parameters() if p.requires_grad)
    parameter.register_hook(lambda _: calls.append("backward"))
    previous = copy_parameters(module)
    make_quiet_trainer(max_epochs=1).fit(module, create_data(task, tmp_path))
    changed = find_changed_parameters(module, previous)
    assert changed
    assert not any(name.startswith(f"{layer_name}.") for name in changed)
    assert module.model.get_submodule(layer_name) is layer
    assert (layer.training, layer.weight_dropout, set(calls)) == (False, 0.375, {"forward", "backward"})


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize("task", ["classification", "tagging"])
def test_fit_trains_only_new_labels_of_frozen_head(tmp_path, task, optimizer):
    module = load_module(task, optimizer=optimizer).requires_grad_(False)

    def get_rows():
        names = module.model.get_resizable_axes()["head.weight"][0]
        return dict(zip(names, module.model.head.weight.tolist(), strict=True))

    old_rows = get_rows()
    for _ in range(2):  # the second adaptation finds no new label
        module.build_model(data := create_data(task, tmp_path))
        initial_rows = get_rows()
        make_quiet_trainer(max_epochs=1).fit(module, data)
        changed = {name for name, row in get_rows().items() if row != old_rows.get(name, initial_rows[name])}
        assert changed == initial_rows.keys() - old_rows.keys() != set()
    module.model.requires_grad_(True)
    make_quiet_trainer(max_epochs=1).fit(module, data)
    assert all(get_rows()[name] != row for name, row in old_rows.items())


def test_fit_rejects_module_without_trainable_parameters(tmp_path):
    module = load_module("classification").requires_grad_(False)
    with pytest.raises(rnnhub.RnnhubError, match="Every parameter has requires_grad=False"):
        make_quiet_trainer(max_epochs=1).fit(
            module, make_data_module("classification", TASK_DATA["classification"](tmp_path))
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("task", TASKS)
def test_fit_preserves_dtype(tmp_path, task, dtype):
    module = load_module(task).to(dtype)
    make_quiet_trainer(max_steps=1).fit(module, create_data(task, tmp_path))
    assert {parameter.dtype for parameter in module.parameters()} == {dtype}


def test_build_model_keeps_float64_values_exact(tmp_path):
    module = load_module("classification").double()
    nn.init.constant_(module.model.head.bias, 0.1)
    module.build_model(create_data("classification", tmp_path))
    assert module.model.head.bias[1:].tolist() == [0.1] * 3


def test_build_model_keeps_replacement_head_of_required_size(tmp_path):
    module = load_module("classification", "embedding")
    module.model.head = head = nn.Linear(32, 4)
    expected = copy.deepcopy(head.state_dict())
    module.build_model(create_data("classification", tmp_path))
    torch.testing.assert_close(module.model.head.state_dict(), expected, rtol=0, atol=0)


def test_build_model_rejects_parametrized_layer_that_needs_resizing(tmp_path):
    module = load_module("classification")
    weight_norm(module.model.head)
    previous = copy_parameters(module)
    with pytest.raises(rnnhub.RnnhubError, match=r"head.weight to have the shape \(4, 32\)"):
        module.build_model(create_data("classification", tmp_path))
    torch.testing.assert_close(copy_parameters(module), previous, rtol=0, atol=0)


def test_fit_resizes_parameters_of_live_graph(tmp_path):
    module = load_module("classification")
    logits = module(torch.ones(1, 2, dtype=torch.int64), torch.tensor([2]))
    make_quiet_trainer(max_steps=1).fit(module, create_data("classification", tmp_path))
    assert (logits.shape[1], module.model.head.out_features) == (3, 4)


def test_pipeline_created_before_fit_uses_new_labels(tmp_path):
    module = load_module("classification", "language_modeling")
    classify = rnnhub.pipeline(module.model)
    assert classify("we saw")[0]["label"].startswith("LABEL_")
    make_quiet_trainer(max_epochs=5).fit(module, create_data("classification", tmp_path))
    assert classify("we saw жук")[0]["label"] == "angry"


def test_build_model_keeps_multi_label_setting_with_placeholder_head(tmp_path):
    module = load_module("classification", "embedding", multi_label=True)
    module.build_model(create_data("classification", tmp_path))
    assert module.config.multi_label


def test_speech_pipeline_follows_characters_added_by_fit(tmp_path):
    module, recording = load_module("speech"), encode_wav(synthesize_speech("é"))
    transcribe = rnnhub.pipeline(module.model)
    transcribe(recording)
    module.build_model(make_data_module("speech", write_speech(tmp_path / "new.parquet", ["é a", "é b", "c é"] * 4)))
    module.model.head.bias.data[module.model.tokenizer.tokens.index("é")] = 100
    assert transcribe(recording)["text"] == "é"
