"""A run's automatic settings, and the metadata of the model that it saves."""

import random
import shutil

import datasets
import filelock
import pytest
import torch
import yaml

import rnnhub
from rnnhub.kernels.cpu.gemm import bfloat16
from rnnhub.training.learning_curve import read_metrics
from rnnhub.training.module import TaskModule
from rnnhub.training.optim import OptimSettings, compute_lr_factor
from rnnhub.workflows.trainer import select_precision
from tests.helpers import (
    TINY_SETTINGS,
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_reviews,
    make_tiny_module,
    write_classification_data,
)


def run_training(directory, rows=60, **settings):
    recipe = {"task": "classification", "data": {"source": write_classification_data(directory, rows)}}
    return rnnhub.train(recipe, directory / "out", TINY_SETTINGS | {"trainer.max_epochs": 3} | settings)


@pytest.mark.parametrize(("rows", "selects_checkpoint"), [(60, False), (1200, True)])
def test_checkpoint_selection_requires_enough_validation_rows(tmp_path, monkeypatch, rows, selects_checkpoint):
    @torch.no_grad()
    def zero_head_in_last_epoch(self, *_):
        if self.current_epoch == 2:
            self.model.head.weight.zero_()

    monkeypatch.setattr(TaskModule, "on_train_batch_end", zero_head_in_last_epoch)
    entry = run_training(tmp_path, rows)
    assert bool(rnnhub.from_pretrained(tmp_path / "out").head.weight.any()) == selects_checkpoint
    assert ("chose the checkpoint" in (tmp_path / "out" / "README.md").read_text("utf-8")) == selects_checkpoint
    assert entry.about.scores[0].rows == pytest.approx(rows / 10, abs=2)


def test_finetune_on_small_file_runs_hundreds_of_steps(tmp_path):
    rnnhub.finetune(
        get_tiny_model_directory("classification"), write_classification_data(tmp_path, 33), tmp_path / "out"
    )
    assert max(read_metrics(tmp_path / "out" / "rnnhub-run" / "logs")["train_loss"]) > 300


def test_card_is_updated_without_training_unless_edited(tmp_path):
    run_training(tmp_path)
    weights, card = (tmp_path / "out" / "model.safetensors").read_bytes(), tmp_path / "out" / "README.md"
    assert run_training(tmp_path, **{"card.summary": "Second."}).about.summary == "Second."
    assert (tmp_path / "out" / "model.safetensors").read_bytes() == weights
    card.write_text("Mine.")
    run_training(tmp_path, **{"card.summary": "Second."})
    with pytest.raises(rnnhub.RnnhubError, match="README.md has been edited"):
        run_training(tmp_path, **{"card.summary": "Third."})
    assert card.read_text() == "Mine."


def test_changed_base_weights_are_different_run(tmp_path):
    source, base = (
        write_classification_data(tmp_path),
        shutil.copytree(get_tiny_model_directory("classification"), tmp_path / "base"),
    )
    rnnhub.finetune(base, source, tmp_path / "out", {"trainer.max_epochs": 1})
    fit_tiny_module("classification", write_classification_data(tmp_path, 200, seed=1), epochs=1).save_pretrained(base)
    with pytest.raises(rnnhub.RnnhubError, match="the base model has changed"):
        rnnhub.finetune(base, source, tmp_path / "out", {"trainer.max_epochs": 1})


def test_concurrent_runs_cannot_share_output_directory(tmp_path):
    (run_directory := tmp_path / "out" / "rnnhub-run").mkdir(parents=True)
    with filelock.FileLock(run_directory / "lock"), pytest.raises(rnnhub.RnnhubError, match="Another run is writing"):
        run_training(tmp_path)


def test_finetuned_checkpoint_keeps_base_terms_but_not_scores(tmp_path):
    module = rnnhub.ClassificationModule.from_pretrained("sentiment-en")
    (trainer := make_quiet_trainer(max_steps=1)).fit(module, rnnhub.ClassificationDataModule("sample-tickets"))
    trainer.save_checkpoint(tmp_path / "best.ckpt")
    rnnhub.ClassificationModule.load_from_checkpoint(tmp_path / "best.ckpt").save_pretrained(tmp_path / "restored")
    about = rnnhub.from_pretrained(tmp_path / "restored").about
    assert (about.scores, about.summary, about.base_model) == ((), "", "sentiment-en")
    assert about.terms == rnnhub.from_pretrained("sentiment-en").about.terms

    module.save_pretrained(tmp_path / "direct")  # and its card's recipe runs as printed
    recipe = yaml.safe_load((tmp_path / "direct" / "README.md").read_text("utf-8").split("```")[3].removeprefix("yaml"))
    assert rnnhub.train(recipe, tmp_path / "again").about.base_model == "sentiment-en"


def test_shuffled_stream_keeps_validation_rows_disjoint():
    rows = [{"text": f"{text} {index}", "label": label} for index, (text, label) in enumerate(make_reviews(100))]
    stream = datasets.IterableDataset.from_generator(lambda: iter(random.sample(rows, len(rows))))
    data = make_data_module("classification", stream)
    training, validation = ({record.text for record in data.iter_records(split)} for split in ("train", "validation"))
    assert (len(training), len(validation), len(training | validation)) == (90, 10, 100)


def test_fit_without_steps_keeps_calibration(tmp_path):
    module, data = (
        make_tiny_module("classification"),
        make_data_module("classification", write_classification_data(tmp_path)),
    )
    (trainer := make_quiet_trainer(max_epochs=4)).fit(module, data)
    temperature = module.model.temperature.item()
    trainer.fit(module, data)
    assert module.model.temperature.item() == temperature != 1


def test_trainer_reports_unsupported_data(tmp_path):
    module = rnnhub.TaggingModule.from_pretrained(get_tiny_model_directory("tagging"))
    with pytest.raises(rnnhub.RnnhubError, match="takes its batches from a TaggingDataModule"):
        make_quiet_trainer().validate(module, make_data_module("classification", write_classification_data(tmp_path)))
    with pytest.raises(rnnhub.RnnhubError, match="takes its batches from a TaggingDataModule"):
        make_quiet_trainer(max_epochs=1).fit(module, torch.utils.data.DataLoader([1, 2]))
    with pytest.raises(rnnhub.RnnhubError, match="rnnhub.pipeline"):
        make_quiet_trainer().predict(module, make_data_module("tagging", "sample-orders"))


@pytest.mark.parametrize(
    "key", ["val_check_interval", "check_val_every_n_epoch", "accumulate_grad_batches", "max_epochs", "max_steps"]
)
def test_trainer_settings_reject_zero_interval_or_limit(tmp_path, key):
    with pytest.raises(rnnhub.RnnhubError, match=f"trainer.{key}"):
        run_training(tmp_path, **{f"trainer.{key}": 0})


def compute_weight_update(source, steps=1, **options):
    """Return the flattened weight update of plain SGD with lr=1."""
    torch.manual_seed(0)
    settings = {"optimizer": "sgd", "lr": 1, "momentum": 0, "weight_decay": 0, "schedule": "constant"}
    module = make_tiny_module("classification", **settings, clip_norm=options.pop("clip_norm", None))
    data = make_data_module("classification", source, batch_size=options.pop("batch_size", 100), validation_fraction=0)
    module.build_model(data)
    before = torch.nn.utils.parameters_to_vector(module.parameters()).detach()
    make_quiet_trainer(max_steps=steps, **options).fit(module, data)
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach() - before


def test_accumulation_of_unequal_batches_matches_one_batch(tmp_path):
    source = write_classification_data(tmp_path, 23)  # 10, 10 and 3 rows
    torch.testing.assert_close(
        compute_weight_update(source, batch_size=10, accumulate_grad_batches=3), compute_weight_update(source)
    )


def test_clipping_scales_global_gradient_norm(tmp_path):
    unclipped = compute_weight_update(source := write_classification_data(tmp_path, 23))
    torch.testing.assert_close(compute_weight_update(source, clip_norm=0.01), unclipped * 0.01 / unclipped.norm())
    assert compute_weight_update(source, clip_norm=0.01, gradient_clip_val=0.02).norm() == pytest.approx(0.02, rel=1e-3)


def test_trainer_clipping_works_in_mixed_precision(tmp_path):
    step = compute_weight_update(
        write_classification_data(tmp_path, 23), gradient_clip_val=0.02, precision="bf16-mixed"
    )
    assert step.norm() == pytest.approx(0.02, rel=1e-3)


def test_compute_lr_factor_warms_up_and_decays():
    def compute_factors(total=1000, **settings):
        return [compute_lr_factor(step, OptimSettings(**settings), total) for step in (0, 100, 325, 1000)]

    assert compute_factors() == pytest.approx([1 / 101, 1, 0.75, 0])
    assert compute_factors(schedule="cosine") == pytest.approx([1 / 101, 1, 0.5 + 0.5**1.5, 0])
    assert compute_factors(float("inf")) == compute_factors(schedule="constant") == pytest.approx([1 / 101, 1, 1, 1])


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16-mixed"), (False, "16-mixed")])
def test_select_precision_depends_on_hardware(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    monkeypatch.setattr(bfloat16, "IS_SUPPORTED", native)
    small, large = torch.nn.Linear(10, 10), torch.nn.Linear(1000, 1000)
    assert (select_precision("cuda", small), select_precision("cpu", small)) == (expected, "32-true")
    assert select_precision("cpu", large) == ("bf16-mixed" if native else "32-true")


def test_recipe_trains_in_mixed_precision(tmp_path):
    assert run_training(tmp_path, 300, **{"trainer.precision": "bf16-mixed"}).about.scores[0].value > 0.9
