"""Training and prediction with a user's own DataLoader."""

import functools
import json
import pickle

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

import rnnhub
from rnnhub.tasks import TASKS
from tests.helpers import (
    CUES,
    TASK_DATA,
    encode_wav,
    make_data_module,
    make_quiet_trainer,
    make_reviews,
    make_sentences,
    make_tiny_module,
    make_translations,
    make_utterances,
    make_verses,
    synthesize_speech,
    write_jsonl,
)

WAVE = np.sin(np.arange(200) / 3)
ROWS = {
    "tagging": [{"tokens": words, "tags": tags} for words, tags in make_sentences(24)],
    "classification": [{"text": text, "label": label} for text, label in make_reviews(24)],
    "embedding": [{"text": text, "vector": [int(label == cue) for cue in CUES]} for text, label in make_reviews(24)],
    "language_modeling": [{"text": text} for text in make_verses(24)],
    "translation": [{"source": source, "target": target} for source, target in make_translations(24)],
    "autoencoding": [{"text": text} for text in make_verses(24)],
    "speech": [{"audio": encode_wav(synthesize_speech(text)), "text": text} for text in make_utterances(24)],
    "signals": [{"values": WAVE[i : 2 * i + 5] + i % 2, "label": ["low", "high"][i % 2]} for i in range(24)],
    "forecasting": [{"history": WAVE[i : i + 30], "future": WAVE[i + 30 : i + 33]} for i in range(24)],
    "trees": [{"tree": f"({label} (neutral it) ({label} {text.split()[0]}))"} for text, label in make_reviews(24)],
}
INPUT_COLUMNS = {
    "tagging": "tokens",
    "translation": "source",
    "speech": "audio",
    "signals": "values",
    "forecasting": "history",
    "trees": "tree",
}


def build_module(task, **settings):
    module = make_tiny_module(task, **settings)
    module.build_model(rnnhub.ForecastingDataModule(WAVE) if task == "forecasting" else ROWS[task])
    return module


def get_pipeline_inputs(task, rows):
    if task == "tagging":
        return [" ".join(row["tokens"]) for row in rows]
    return [row[INPUT_COLUMNS.get(task, "text")] for row in rows]


@torch.no_grad()
def compute_mean_loss(module, rows):
    batch = module.collate(rows)
    loss = module.eval().compute_loss(batch) * batch["weight"]
    module.train()
    return loss.item()


@pytest.mark.parametrize("task", TASKS)
def test_fit_with_workers_and_sampler_lowers_loss(task):
    module, rows = build_module(task, lr=0.01), ROWS[task]
    initial_loss = compute_mean_loss(module, rows)
    sampler = WeightedRandomSampler([1.0] * len(rows), 48)
    loader = DataLoader(rows, batch_size=6, sampler=sampler, num_workers=1, collate_fn=module.collate)
    trainer = make_quiet_trainer(max_epochs=1, num_sanity_val_steps=0)
    trainer.fit(module, loader, DataLoader(rows[:4], batch_size=3, collate_fn=module.collate))
    assert trainer.global_step == 8
    assert compute_mean_loss(module, rows) < initial_loss
    assert trainer.callback_metrics["val_score"].isfinite()


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("has_targets", [True, False])
def test_predict_equals_pipeline(task, has_targets):
    module, rows = build_module(task), ROWS[task][:3]
    inputs, column = get_pipeline_inputs(task, rows), INPUT_COLUMNS.get(task, "text")
    rows = rows if has_targets else [{column: row[column]} for row in rows]
    (predictions,) = make_quiet_trainer().predict(module, DataLoader(rows, batch_size=3, collate_fn=module.collate))
    expected = rnnhub.pipeline(module.model)(inputs)
    if task == "forecasting":
        pd.testing.assert_frame_equal(pd.concat(predictions), pd.concat(expected))
    else:
        assert predictions == expected


@pytest.mark.parametrize("task", ["tagging", "classification", "embedding", "translation", "autoencoding", "trees"])
def test_validate_equals_datamodule_score(tmp_path, task):
    module, rows = build_module(task), ROWS[task][:6]
    expected = module.score(make_data_module(task, {"test": write_jsonl(tmp_path / "rows.jsonl", rows)}), "test")
    (scores,) = make_quiet_trainer().test(
        module, DataLoader(rows, batch_size=4, collate_fn=module.collate), verbose=False
    )
    assert scores == pytest.approx({name: expected[name.removeprefix("test_")] for name in scores}, rel=1e-4)


def test_language_model_perplexity_equals_pipeline():
    module, rows = build_module("language_modeling"), ROWS["language_modeling"][:1]
    (scores,) = make_quiet_trainer().test(module, DataLoader(rows, collate_fn=module.collate), verbose=False)
    for name, unit in ("test_perplexity", "token"), ("test_word_perplexity", "word"):
        expected = rnnhub.pipeline(module.model).perplexity(rows[0]["text"], per=unit)
        assert scores[name] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("task", TASKS)
def test_collate_pickles_without_weights(task):
    module = build_module(task)
    content = pickle.dumps(module.collate)
    assert b"_rebuild_tensor" not in content
    column = module.data_class.input_column
    torch.testing.assert_close(
        pickle.loads(content)(ROWS[task])[column], module.collate(ROWS[task])[column], equal_nan=True
    )


@pytest.mark.parametrize("task", ["classification", "trees"])
def test_collated_batch_keeps_lengths_on_cpu(task):
    module = build_module(task)
    batch = module.transfer_batch_to_device(module.collate(ROWS[task]), torch.device("meta"), 0)
    assert batch["ids"].is_meta
    assert batch["ids_lengths"].is_cpu
    assert task != "trees" or batch["parents"].is_cpu


def test_collate_does_not_merge_single_word_rows():
    rows = [{"tokens": ["Oslo"], "tags": ["B-LOC"]}] * 4
    assert len(build_module("tagging").collate(rows)["ids"]) == 4


def test_collate_accepts_column_settings():
    module, row = build_module("classification"), ROWS["classification"][0]
    collate = functools.partial(module.collate, text_column="a", label_column="b")
    batch = collate([{"a": row["text"], "b": row["label"], "c": "other"}])
    assert batch["ids"].equal(module.collate([row])["ids"])
    assert batch["inputs"] == [row["text"]]


def test_fit_reports_unknown_label_until_model_is_rebuilt():
    module, rows = build_module("classification"), [*ROWS["classification"], {"text": "so so", "label": "mixed"}]
    loader = DataLoader(rows, batch_size=len(rows), collate_fn=module.collate)
    with pytest.raises(rnnhub.RnnhubError, match=r"label 'mixed'.*build_model\(rows\)"):
        make_quiet_trainer(max_epochs=1).fit(module, loader)
    module.build_model(rows)
    make_quiet_trainer(max_epochs=1).fit(module, loader)
    assert "mixed" in module.config.labels


def test_collate_reports_missing_model_and_missing_columns():
    with pytest.raises(rnnhub.RnnhubError, match="no model yet"):
        make_tiny_module("classification").collate(ROWS["classification"])
    with pytest.raises(rnnhub.RnnhubError, match="row 1 must be a dict"):
        build_module("classification").collate(["a text"])
    with pytest.raises(rnnhub.RnnhubError, match='row 1 has no "values"'):
        build_module("signals").collate([{"label": "low"}])


def test_fit_adds_new_target_tokens_to_translator():
    module = build_module("translation")
    rows = [{"source": "Die rote Kuh", "target": "Die rote Kuh"}] * 8
    target_ids = set(module.collate(rows)["targets"].flatten().tolist())
    assert not target_ids <= set(module.model.get_target_vocabulary().tolist())
    make_quiet_trainer(max_epochs=30).fit(module, DataLoader(rows, batch_size=8, collate_fn=module.collate))
    assert rnnhub.pipeline(module.model)("Die rote Kuh") == [{"translation_text": "Die rote Kuh"}]


def test_fit_discards_pretrained_scores(tmp_path):
    module = rnnhub.ClassificationModule.from_pretrained("sentiment-en")
    assert module.model.about.scores
    rows = [{"text": "A fine film.", "label": "positive"}, {"text": "A dull film.", "label": "negative"}]
    make_quiet_trainer(max_epochs=1).fit(module, DataLoader(rows, batch_size=2, collate_fn=module.collate))
    module.save_pretrained(tmp_path)
    about = json.loads((tmp_path / "config.json").read_bytes())["about"]
    assert (about["scores"], about["base_model"]) == ([], "sentiment-en")


def test_fit_on_loader_after_datamodule_forgets_that_data(tmp_path):
    module, trainer = make_tiny_module("classification"), make_quiet_trainer(max_epochs=1)
    trainer.fit(module, make_data_module("classification", TASK_DATA["classification"](tmp_path, 30, 0)))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, DataLoader(ROWS["classification"], batch_size=8, collate_fn=module.collate))
    module.save_pretrained(tmp_path / "model")
    assert "reviews-0.csv" not in (tmp_path / "model" / "README.md").read_text("utf-8")


def test_ngram_module_counts_rows_and_rejects_fine_tuning(tmp_path):
    module, rows = rnnhub.LanguageModelingModule(ngram=2, vocab_size=300), ROWS["language_modeling"]
    module.build_model(rows)
    loader = DataLoader(rows, batch_size=len(rows), collate_fn=module.collate)
    make_quiet_trainer(max_epochs=1).fit(module, loader)
    assert make_quiet_trainer().test(module, loader, verbose=False)[0]["test_perplexity"] < 5
    module.save_pretrained(tmp_path)
    with pytest.raises(rnnhub.RnnhubError, match="cannot be fine-tuned"):
        make_quiet_trainer(max_epochs=1).fit(rnnhub.LanguageModelingModule.from_pretrained(tmp_path), loader)


def test_collate_encodes_regression_targets_and_spans():
    regressor, tagger = make_tiny_module("signals"), build_module("tagging")
    regressor.build_model(rows := [{"values": WAVE[: 5 + index], "target": index} for index in range(3)])
    assert regressor.collate(rows)["targets"].flatten().tolist() == pytest.approx([-(1.5**0.5), 0, 1.5**0.5])
    from_spans = tagger.collate([{"text": "we saw Oslo", "spans": [[7, 11, "LOC"]]}])
    assert from_spans["tags"].equal(
        tagger.collate([{"tokens": ["we", "saw", "Oslo"], "tags": ["O", "O", "B-LOC"]}])["tags"]
    )


def test_fit_skips_unusable_clips():
    module, rows = build_module("speech"), ROWS["speech"][:2]
    too_short = {"audio": encode_wav(synthesize_speech("a")), "text": "ab ba ca cb ab ba ca cb"}
    assert compute_mean_loss(module, [*rows, too_short]) == pytest.approx(compute_mean_loss(module, rows), rel=1e-4)


def test_callbacks_see_model_in_setup(tmp_path):
    class ParameterCounter(lightning.Callback):
        def setup(self, trainer, module, stage):
            self.count = len(list(module.parameters()))

    module, counter = make_tiny_module("classification"), ParameterCounter()
    data = make_data_module("classification", TASK_DATA["classification"](tmp_path, 12, 0))
    make_quiet_trainer(max_steps=1, callbacks=[counter]).fit(module, data)
    assert counter.count == len(list(module.parameters())) > 0
