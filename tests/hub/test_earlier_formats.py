"""Files saved by an earlier release still load. The files in format_1/ are never regenerated."""

from pathlib import Path

import pytest
import torch

import rnnhub
from tests.helpers import make_data_module, make_quiet_trainer, write_tagging_data

FIXTURES = Path(__file__).parent / "format_1"
TEXT = "we saw Bo Lind near Zürich ."
ENTITIES = [
    {"entity_group": "PER", "score": 0.9305, "word": "Bo Lind", "start": 7, "end": 14},
    {"entity_group": "LOC", "score": 0.8764, "word": "Zürich", "start": 20, "end": 26},
]


def test_format_1_model_directory_loads():
    model = rnnhub.from_pretrained(FIXTURES / "tagger")
    assert rnnhub.pipeline(model)(TEXT) == [pytest.approx(entity, abs=1e-4) for entity in ENTITIES]
    assert [score.metric for score in model.about.scores] == ["f1", "precision", "recall"]


def test_format_1_checkpoint_loads_without_data():
    model = rnnhub.TaggingModule.load_from_checkpoint(FIXTURES / "tagger.ckpt").model
    assert rnnhub.pipeline(model)(TEXT) == [pytest.approx(entity, abs=2e-3) for entity in ENTITIES]  # not rounded


def test_format_1_checkpoint_resumes_with_optimizer_state(tmp_path):
    module, trainer = (
        rnnhub.TaggingModule.load_from_checkpoint(FIXTURES / "tagger.ckpt"),
        make_quiet_trainer(max_epochs=7),
    )
    trainer.fit(module, make_data_module("tagging", write_tagging_data(tmp_path)), ckpt_path=FIXTURES / "tagger.ckpt")
    assert trainer.global_step == 49
    assert all(state["step"] == torch.tensor(49) for state in trainer.optimizers[0].state.values())
    assert [entity["word"] for entity in rnnhub.pipeline(module.model)(TEXT)] == ["Bo Lind", "Zürich"]
