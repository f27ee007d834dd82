import copy

import pytest
import torch

import rnnhub
from rnnhub.tasks import TASKS
from tests.helpers import (
    ENTITIES,
    TASK_DATA,
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_reviews,
    make_sentences,
    write_classification_data,
    write_conll,
    write_csv,
)

NEW_CUES = {"angry": ["злой"], "POSITIVE": ["great"]}
NEW_ENTITIES = {"ANIMAL": ["жук", "ёж"], "PER": ENTITIES["PER"]}


def test_classifier_keeps_weights_and_learns_new_labels(tmp_path):
    base = rnnhub.from_pretrained(get_tiny_model_directory("classification"))
    module = rnnhub.ClassificationModule.from_pretrained(get_tiny_model_directory("classification"), lr=0.03)
    module.build_model(
        data := make_data_module("classification", write_csv(tmp_path / "new.csv", make_reviews(80, 1, NEW_CUES)))
    )
    model, base_vocabulary_size = module.model, base.tokenizer.size
    assert model.config.labels == ("POSITIVE", "angry")
    assert torch.equal(model.head.weight[0], base.head.weight[base.config.labels.index("positive")])
    assert model.tokenizer.size > base_vocabulary_size
    assert torch.equal(model.encoder.embedding.weight[:base_vocabulary_size], base.encoder.embedding.weight)
    torch.testing.assert_close(model.encoder.rnn.state_dict(), base.encoder.rnn.state_dict(), rtol=0, atol=0)

    make_quiet_trainer(max_epochs=4).fit(module, data)
    assert [r["label"] for r in rnnhub.pipeline(module.model)(["the злой", "the great"])] == ["angry", "POSITIVE"]


def test_tagger_keeps_transitions_of_reindexed_tags(tmp_path):
    base = rnnhub.from_pretrained(get_tiny_model_directory("tagging"))
    module = rnnhub.TaggingModule.from_pretrained(get_tiny_model_directory("tagging"), lr=0.03)
    entities = NEW_ENTITIES | {"LOC": ENTITIES["LOC"]}
    module.build_model(
        data := make_data_module("tagging", write_conll(tmp_path / "new.conll", make_sentences(80, 1, entities)))
    )
    model = module.model
    new_indices = [model.tags.index(tag) for tag in base.tags]
    assert new_indices != list(range(len(new_indices)))
    assert torch.equal(model.head.weight[new_indices], base.head.weight)
    assert torch.equal(model.crf.transitions[new_indices][:, new_indices], base.crf.transitions)

    make_quiet_trainer(max_epochs=4).fit(module, data)
    assert rnnhub.pipeline(module.model).tag(["the", "жук", "saw", "Ada", "."]) == ["O", "B-ANIMAL", "O", "B-PER", "O"]


@pytest.mark.parametrize(
    "settings",
    [{"embedding_size": "one-hot", "tokenizer": "word"}, {"cell": "jordan", "feed_back_tags": True, "num_layers": 2}],
    ids=str,
)
def test_recurrent_weights_resize_with_tokens_and_tags(tmp_path, settings):
    module = fit_tiny_module("tagging", TASK_DATA["tagging"](tmp_path, 40, 0), epochs=1, **settings)
    base, entities = copy.deepcopy(module.model), ENTITIES | {"THING": ["жук"]}  # the new tags and token sort last
    module.build_model(
        make_data_module("tagging", write_conll(tmp_path / "new.conll", make_sentences(40, 1, entities)))
    )
    new = module.model.state_dict()
    assert any(weight.shape != new[name].shape for name, weight in base.state_dict().items() if ".rnn." in name)
    for name, weight in base.state_dict().items():
        assert torch.equal(new[name][tuple(map(slice, weight.shape))], weight), name


@pytest.mark.parametrize("task", TASKS)
def test_from_pretrained_rejects_changed_hidden_size(task):
    with pytest.raises(rnnhub.RnnhubError, match="model.hidden_size is 16 in .*; fine-tuning cannot change it"):
        TASKS[task].load_class("Module").from_pretrained(get_tiny_model_directory(task), hidden_size=8)


@pytest.mark.parametrize("pretrained", [False, True])
def test_tokenizer_excludes_validation_rows(tmp_path, pretrained):
    rows = [(f"{text} {chr(0x4E00 + row)}", label) for row, (text, label) in enumerate(make_reviews(60))]
    data = make_data_module("classification", write_csv(tmp_path / "marked.csv", rows * 2))
    if pretrained:
        (module := rnnhub.ClassificationModule.from_pretrained(get_tiny_model_directory("classification"))).build_model(
            data
        )
    else:
        module = fit_tiny_module("classification", data.source, epochs=1)
    train, validation = ({record.text[-1] for record in data.iter_records(split)} for split in ("train", "validation"))
    assert (len(train), len(validation)) == (54, 6)
    assert (train | validation) & set(module.model.tokenizer.tokens) == train


def test_dataset_cache_invalidates_on_changed_file(tmp_path):
    first = fit_tiny_module("classification", path := write_classification_data(tmp_path, 30), epochs=1)
    second = fit_tiny_module("classification", write_csv(path, make_reviews(30, 0, NEW_CUES)), epochs=1)
    assert set(first.config.labels).isdisjoint(second.config.labels)


@pytest.mark.parametrize(
    ("task", "sample", "rows", "labels"),
    [
        ("classification", "sample-tickets", 160, ("account", "billing", "delivery", "technical")),
        ("tagging", "sample-orders", 120, ("CITY", "DATE", "PRODUCT")),
    ],
)
def test_sample_corpora_load_by_name_and_appear_in_card(tmp_path, caplog, task, sample, rows, labels):
    rnnhub.finetune(get_tiny_model_directory(task), sample, tmp_path / "out", {"trainer.max_epochs": 1})
    assert rnnhub.from_pretrained(tmp_path / "out").config.labels == labels
    assert f"{sample} (model-written), which has {rows} training rows" in (tmp_path / "out/README.md").read_text(
        "utf-8"
    )
    assert "cut a token" not in caplog.text
