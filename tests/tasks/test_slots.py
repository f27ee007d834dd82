"""A tagger whose data has intents."""

import json
import random
import re
import sys

import pytest
import torch
from seqeval.metrics import f1_score

import rnnhub
from rnnhub.data.loading.dataset import pad_sequences
from tests.helpers import (
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_tiny_module,
    run_cli,
    write_jsonl,
    write_tagging_data,
)
from tests.processes import assert_same_weights, assert_succeeded, posix_only, run_process, write_recipe

# A name's label depends on the intent.
VERBS = {"Play": ("play", "song"), "Watch": ("watch", "film"), "Weather": ("forecast", "city")}
NAMES = ["Oslo", "Blue Moon", "Lima", "Old New York"]


def make_requests(rows, seed=0, verbs=VERBS):
    rng, records = random.Random(seed), []
    for row in range(rows):
        intent, name = list(verbs)[row % len(verbs)], rng.choice(NAMES).split()
        verb, label = verbs[intent]
        before = [*rng.choices(["now", "please", "just", "do"], k=rng.randint(0, 3)), verb]
        tags = ["O"] * len(before) + [f"B-{label}"] + [f"I-{label}"] * (len(name) - 1)
        records.append({"tokens": before + name, "tags": tags, "intent": intent})
    return records


def remove_intents(rows):
    return [{key: value for key, value in row.items() if key != "intent"} for row in rows]


def get_intent_and_slots(result):
    return result["intent"], [(slot["word"], slot["entity_group"]) for slot in result["slots"]]


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("slots")
    torch.manual_seed(0)
    fit_tiny_module("tagging", write_jsonl(directory / "train.jsonl", make_requests(150))).save_pretrained(
        directory / "model"
    )
    return directory / "model"


def test_parse_returns_intent_and_slots(model_directory):
    nlu, texts = (
        rnnhub.pipeline(model_directory),
        ["please play Oslo", "", "watch Blue Moon", " \n", "do forecast Oslo"],
    )
    results = nlu.parse(texts)
    assert list(map(get_intent_and_slots, results)) == [
        ("Play", [("Oslo", "song")]),
        (None, []),
        ("Watch", [("Blue Moon", "film")]),
        (None, []),
        ("Weather", [("Oslo", "city")]),
    ]
    assert [result["slots"] for result in results] == nlu(texts)
    assert list(nlu.parse(iter(texts))) == results
    unbatched = nlu.parse(texts[2])
    assert 0.9 < unbatched["score"] <= 1
    assert unbatched["score"] == pytest.approx(results[2]["score"])
    assert "Play, Watch, Weather" in (model_directory / "README.md").read_text("utf-8")


def test_parse_accepts_tagger_without_intents():
    assert get_intent_and_slots(rnnhub.pipeline(get_tiny_model_directory("tagging")).parse("we saw Oslo")) == (
        None,
        [("Oslo", "LOC")],
    )


def test_intent_conditions_slot_tags(model_directory):
    model = rnnhub.from_pretrained(model_directory)
    model.intent.tag_bias.data[model.config.intents.index("Watch"), model.tags.index("S-film")] = 30
    assert get_intent_and_slots(rnnhub.pipeline(model).parse("play Oslo")) == ("Play", [("Oslo", "song")])
    model.intent.scorer.bias.data[model.config.intents.index("Watch")] = 1000
    intent, slots = get_intent_and_slots(rnnhub.pipeline(model).parse("play Oslo"))
    assert (intent, {label for _, label in slots}) == ("Watch", {"film"})


def test_cli_prints_intent_on_request(model_directory, tmp_path):
    assert json.loads(run_cli("predict", model_directory, "play Lima", "--json").out)[0]["entity_group"] == "song"
    lines = run_cli(
        "predict", model_directory, "decoding.intent=true", "--json", stdin=b"play Lima\n\n"
    ).out.splitlines()
    assert [get_intent_and_slots(json.loads(line)) for line in lines] == [("Play", [("Lima", "song")]), (None, [])]
    table = write_jsonl(tmp_path / "texts.jsonl", [{"text": "watch Lima"}, {"text": ""}])
    header, first, blank = run_cli(
        "predict", model_directory, "--input", table, "decoding.intent=true"
    ).out.splitlines()
    assert (header, blank) == ("text,predicted_intent,predicted_score,predicted_slots", ",,,")
    assert first.startswith("watch Lima,Watch,")
    assert "has none" in run_cli("predict", get_tiny_model_directory("tagging"), "x", "decoding.intent=true").err
    assert "'decoding.intent'" in run_cli("predict", model_directory, "x", "decoding.intents=true").err


def test_evaluate_matches_pipeline_predictions(model_directory, tmp_path, caplog):
    rng, rows = random.Random(0), make_requests(300, 1)
    for row in rows:
        if rng.random() < 0.3:
            row["intent"] = rng.choice(["play", "Watch", "Order", None])
        if rng.random() < 0.2:
            row["tags"][-1] = "O"
    report, nlu = (
        rnnhub.evaluate(model_directory, write_jsonl(tmp_path / "noisy.jsonl", rows)),
        rnnhub.pipeline(model_directory),
    )
    tags, results = nlu.tag([row["tokens"] for row in rows]), nlu.parse([" ".join(row["tokens"]) for row in rows])
    matches = [
        (row["intent"].title() == result["intent"], row["tags"] == predicted)
        for row, result, predicted in zip(rows, results, tags, strict=True)
        if row["intent"]
    ]
    assert report["f1"] == pytest.approx(f1_score([row["tags"] for row in rows], tags))
    assert report["intent_accuracy"] == sum(intent for intent, _ in matches) / len(matches)
    assert report["sentence_accuracy"] == sum(map(all, matches)) / len(matches)
    assert 0.4 < report["sentence_accuracy"] < report["intent_accuracy"] < 0.95
    assert f"{len(rows) - len(matches)} rows had no intent" in caplog.text
    assert f"{sum(row['intent'] == 'Order' for row in rows)} rows had an intent that the model lacks" in caplog.text


def test_row_without_intent_trains_only_slots(tmp_path):
    rows = make_requests(4)
    source = write_jsonl(tmp_path / "a.jsonl", [*remove_intents(rows[:1]), *rows[1:]])
    data, module = make_data_module("tagging", source, validation_fraction=0), make_tiny_module("tagging")
    module.build_model(data)
    for row in (0, 1):
        module.compute_loss(data.get_dataset("train", module.model).get_batch(torch.tensor([row]).numpy())).backward()
        assert module.model.head.weight.grad.any()
        assert module.model.intent.scorer.weight.grad.any() == bool(row)


def test_evaluate_scores_only_slots_without_intents(model_directory, tmp_path, caplog):
    slots_only = write_jsonl(tmp_path / "plain.jsonl", remove_intents(make_requests(30, 1)))
    assert list(rnnhub.evaluate(model_directory, slots_only))[:4] == ["f1", "precision", "recall", "loss"]

    train = write_jsonl(tmp_path / "train.jsonl", make_requests(60))
    module = fit_tiny_module("tagging", train, epochs=1, data={"validation": slots_only})
    module.save_pretrained(tmp_path / "joint")
    scores = rnnhub.from_pretrained(tmp_path / "joint").about.scores
    assert [score.metric for score in scores] == ["f1", "precision", "recall"]

    fit_tiny_module("tagging", train, epochs=1, data={"intent_column": False}).save_pretrained(tmp_path / "slots")
    assert "intent_accuracy" not in rnnhub.evaluate(tmp_path / "slots", train)
    assert "60 rows had an intent, but the model has none" in caplog.text


def adapt_model(base, source):
    module = rnnhub.TaggingModule.from_pretrained(base)
    module.build_model(make_data_module("tagging", source))
    return module.model.eval()


def test_finetuning_warns_when_intents_are_dropped(model_directory, tmp_path, caplog):
    assert not adapt_model(
        model_directory, write_jsonl(tmp_path / "a.jsonl", remove_intents(make_requests(30)))
    ).config.intents
    assert "a.jsonl has no intents, so the model loses its own" in caplog.text


def test_warnings_count_source_rows_not_augmented_copies(model_directory, tmp_path, caplog):
    path = write_jsonl(tmp_path / "a.jsonl", make_requests(20) + remove_intents(make_requests(1)))
    data = make_data_module("tagging", path, passage_copies=1, upper_case_copies=1, validation_fraction=0)
    assert len(data.get_dataset("train", rnnhub.from_pretrained(model_directory))) == 63
    assert caplog.messages == [
        "a.jsonl: 1 rows had no intent, so only their slots count (the first is a.jsonl line 21)."
    ]


def test_finetuning_keeps_intents_by_name(model_directory, tmp_path):
    verbs = {"Call": ("call", "contact"), "watch": VERBS["Watch"], "Play": VERBS["Play"]}
    old, new = (
        rnnhub.from_pretrained(model_directory),
        adapt_model(model_directory, write_jsonl(tmp_path / "a.jsonl", make_requests(30, 0, verbs))),
    )
    assert (old.config.intents, new.config.intents) == (("Play", "Watch", "Weather"), ("Call", "Play", "watch"))
    assert torch.equal(new.intent.scorer.weight[1:], old.intent.scorer.weight[:2])
    assert torch.equal(new.intent.scorer.bias[1:], old.intent.scorer.bias[:2])
    for tag in ("O", "S-film", "B-song"):
        trained_bias = old.intent.tag_bias[:2, old.tags.index(tag)].tolist()
        assert all(trained_bias)
        assert new.intent.tag_bias[:, new.tags.index(tag)].tolist() == [0, *trained_bias]


def test_adding_intents_keeps_initial_emissions(tmp_path):
    rows = [{"text": "Ada saw Oslo", "slots": {"PER": "Ada", "LOC": "Oslo"}, "intent": name} for name in "ab"]
    old = rnnhub.from_pretrained(get_tiny_model_directory("tagging"))
    module = rnnhub.TaggingModule.from_pretrained(get_tiny_model_directory("tagging"))
    module.build_model(make_data_module("tagging", write_jsonl(tmp_path / "a.jsonl", rows), validation_fraction=0))
    (tokens,) = old.tokenizer.encode_with_offsets(["we saw Bo Lind near Lima"])
    inputs = *pad_sequences([tokens.ids]), torch.tensor([tokens.bounds])
    assert module.config.intents == ("a", "b")
    assert torch.equal(module.model.eval()(*inputs), old(*inputs))


@pytest.mark.parametrize("data_has_intents", [True, False])
@pytest.mark.parametrize("base_has_intents", [True, False])
def test_finetuning_data_determines_intents(model_directory, tmp_path, base_has_intents, data_has_intents):
    rows = make_requests(120, 2, {"Call": ("call", "contact"), "Play": VERBS["Play"]})
    source = write_jsonl(tmp_path / "a.jsonl", rows if data_has_intents else remove_intents(rows))
    base = model_directory if base_has_intents else get_tiny_model_directory("tagging")
    rnnhub.finetune(base, source, tmp_path / "tuned", {"optim.lr": 0.03, "trainer.max_epochs": 4})
    result = rnnhub.pipeline(tmp_path / "tuned").parse("please call Lima")
    assert get_intent_and_slots(result) == ("Call" if data_has_intents else None, [("Lima", "contact")])


def test_rare_intent_stays_in_training_split(tmp_path):
    rows = make_requests(9, 0, {"Play": VERBS["Play"]})
    rows.append({"tokens": ["queue", "Oslo"], "tags": ["O", "B-song"], "intent": "Queue"})
    source = write_jsonl(tmp_path / "a.jsonl", rows)
    for seed in range(8):
        data = make_data_module("tagging", source, validation_fraction=0.6, seed=seed)
        assert "Queue" in {record.intent for record in data.iter_records("train")}


def test_checkpoint_restores_intents(tmp_path):
    trainer, module = make_quiet_trainer(max_epochs=1), make_tiny_module("tagging")
    trainer.fit(module, make_data_module("tagging", write_jsonl(tmp_path / "a.jsonl", make_requests(30))))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    loaded = rnnhub.TaggingModule.load_from_checkpoint(tmp_path / "last.ckpt")
    assert rnnhub.pipeline(loaded.model).parse("play Oslo") == rnnhub.pipeline(module.model).parse("play Oslo")


def test_train_rejects_intents_setting(tmp_path):
    recipe = {"task": "tagging", "model": {"intents": ["a"]}, "data": {"source": str(write_tagging_data(tmp_path))}}
    with pytest.raises(rnnhub.RnnhubError, match="Unknown setting 'model.intents'"):
        rnnhub.train(recipe, tmp_path / "out")


@posix_only
def test_two_ranks_match_single_process_weights_and_scores(tmp_path):
    rows = make_requests(47)
    source = write_jsonl(tmp_path / "train.jsonl", rows[:25] + remove_intents(rows[25:]))
    settings = dict.fromkeys(["model.dropout", "model.embedding_dropout", "model.weight_dropout"], 0)
    settings |= {"optim.optimizer": "sgd", "optim.lr": 0.3, "data.batch_size": 5, "data.validation": source}
    arguments = ["train", *write_recipe(tmp_path, "tagging", source, **settings), "--out"]
    one = run_cli(*arguments, tmp_path / "1")
    two = assert_succeeded(run_process(sys.executable, "-m", "rnnhub", *arguments, tmp_path / "2", "trainer.devices=2"))
    assert_same_weights(tmp_path / "1", tmp_path / "2", tolerance=2e-5)
    epochs = [re.findall(r"validation (f1.*intent_accuracy.*), loss", log) for log in (one.err, two.stderr)]
    assert len(epochs[0]) == 3
    assert epochs[0] == epochs[1]
