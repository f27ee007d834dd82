"""The licence of a trained model, and the ids in its card."""

import json
import shutil

import pytest
from huggingface_hub import ModelCard
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.hub.card_metadata import build_metadata, dump_yaml, make_dataset_id, upgrade_metadata
from rnnhub.hub.licenses import combine_licenses
from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, Manifest, ModelCardData, Score
from rnnhub.hub.resolve import list_bundled_models
from rnnhub.tasks import TASKS
from rnnhub.utils.resources import get_bundled_directory
from tests.helpers import (
    TINY_SETTINGS,
    fit_tiny_module,
    make_data_module,
    make_quiet_trainer,
    make_tiny_module,
    run_cli,
    write_tagging_data,
)
from tests.hub.card_rules import find_metadata_errors
from tests.processes import TESTS_DIRECTORY

pytestmark = pytest.mark.slow

ONE_EPOCH = {"trainer.max_epochs": 1}


def build_card(about, name="model", hub_task="translation"):
    return f"---\n{dump_yaml(build_metadata(about, name, hub_task))}---\n"


def make_score(dataset):
    return Score(dataset=dataset, split="test", metric="f1", value=0.5, rows=1)


@pytest.fixture
def open_corpus(tmp_path, monkeypatch):
    """Synthetic data under the name of a CC BY 4.0 corpus."""
    (tmp_path / "wnut17").mkdir()
    shutil.copy(write_tagging_data(tmp_path, 40), tmp_path / "wnut17" / "train.conll")
    monkeypatch.setenv("RNNHUB_DATA_DIR", str(tmp_path))
    return "wnut17"


def test_finetune_on_user_data_has_unknown_license_and_can_be_pushed(hub, client, tmp_path):
    data = tmp_path / "my orders.jsonl"
    data.write_bytes(
        b"".join((get_bundled_directory("samples") / "orders.jsonl").read_bytes().splitlines(keepends=True)[:30])
    )
    base, entry = rnnhub.from_pretrained("slots-en"), rnnhub.finetune("slots-en", data, tmp_path / "out", ONE_EPOCH)
    assert (base.about.license, entry.about.license, entry.about.terms) == ("cc0-1.0", "unknown", base.about.terms)
    assert client(run_cli, "push", "out", "me/orders").status == 0
    card = ModelCard(hub.repos["me/orders"].files[CARD_NAME].decode()).data
    assert card.license == "unknown"
    assert {(r.dataset_type, r.dataset_name) for r in card.eval_results} == {("my-orders.jsonl", data.name)}


def test_license_covers_every_fit_of_a_module(tmp_path, open_corpus):
    module, licenses = make_tiny_module("tagging"), []
    for source in (open_corpus, write_tagging_data(tmp_path, 40, 1), open_corpus):
        make_quiet_trainer(max_epochs=1).fit(module, make_data_module("tagging", source))
        licenses.append(module.model.about.license)
    assert licenses == ["cc-by-4.0", "unknown", "unknown"]


def test_license_is_unknown_with_pretrained_embeddings(tmp_path, open_corpus):
    (vectors := tmp_path / "vectors.txt").write_text("the 1 2 3\nwe 3 1 2\nsaw 2 3 1\n")
    module = make_tiny_module("tagging", embeddings=str(vectors), embedding_size=2)
    module.build_model(make_data_module("tagging", open_corpus))
    assert module.model.about.license == "unknown"


def test_license_from_earlier_checkpoint_is_corrected_on_save(tmp_path):
    module = fit_tiny_module("tagging", write_tagging_data(tmp_path, 20), epochs=1)
    module.model.about = module.model.about.replace(license="cc0-1.0")  # as such a checkpoint restores it
    module.save_pretrained(tmp_path / "out")
    assert Manifest.read(tmp_path / "out").about.license == "unknown"


def test_student_license_is_unknown_with_user_transfer_text(tmp_path, open_corpus):
    teacher, texts = tmp_path / "teacher", tmp_path / "private.txt"
    rnnhub.train({"task": "tagging", "data": {"source": open_corpus}}, teacher, TINY_SETTINGS | ONE_EPOCH)
    texts.write_text("we saw Oslo today\nthey left Rome\n")
    settings = TINY_SETTINGS | ONE_EPOCH | {"distill.copies": 1, "model.embeddings": None}
    for name, extra_texts, expected in [("open", {}, "cc-by-4.0"), ("private", {str(texts): 1}, "unknown")]:
        entry = rnnhub.distill(teacher, open_corpus, tmp_path / name, settings | {"distill.texts": extra_texts})
        assert entry.about.license == expected


@pytest.mark.parametrize(
    ("license_ids", "expected"),
    [
        (["mit", "mit"], "mit"),
        (["mit", "cc-by-4.0"], "other"),
        (["cc0-1.0", "unknown"], "unknown"),
        (["cc-by-nc-4.0", "unknown"], "other"),
        (["other", "unknown"], "other"),
    ],
)
def test_combine_licenses_keeps_restrictions(license_ids, expected):
    assert combine_licenses(license_ids) == expected


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"license": "MIT"}, {"license": "mit"}),
        ({"license": "CC BY 4.0"}, {"license": "cc-by-4.0"}),
        ({"license": "openrail++"}, {"license": "openrail++"}),
        ({"license": "Acme (internal)"}, {"license": "other", "license_name": "acme-internal"}),
        ({"language": "English"}, {"language": "en"}),
        ({"language": "no"}, {"language": "no"}),
        ({"language": ["zh_CN", "ZH", "yue"]}, {"language": ["zh", "yue"], "language_bcp47": ["zh-CN"]}),
    ],
)
def test_metadata_converts_values_to_ids(values, expected):
    card = build_card(ModelCardData(**values))
    assert ModelCard(card).data.to_dict().items() >= expected.items()
    assert find_metadata_errors(card) == []


@pytest.mark.parametrize(
    ("name", "expected"),
    [("acme/reviews", "acme/reviews"), ("Hôtel (1).csv", "Hotel-1-csv"), ("订单", "custom"), ("a..b.git", "a-b-git")],
)
def test_dataset_id_resembles_name(name, expected):
    assert make_dataset_id(name) == expected


@given(st.text(min_size=1) | st.text("a1e_-./ é", min_size=1, max_size=8) | st.text("a.-", min_size=95, max_size=140))
def test_metadata_is_valid_and_stable_for_any_text(text):
    about = ModelCardData(language=text, license=f"{text} x", scores=(make_score(text),))
    card = build_card(about, name=text)
    assert find_metadata_errors(card) == []
    assert upgrade_metadata(card, about) == card


@pytest.mark.parametrize("name", ["1e-3", "08"])
def test_metadata_quotes_numeric_names(name):
    assert find_metadata_errors(build_card(ModelCardData(scores=(make_score(name),)), name)) == []


@pytest.mark.parametrize("task", TASKS)
def test_metadata_has_valid_pipeline_tag(task):
    assert find_metadata_errors(build_card(ModelCardData(), hub_task=TASKS[task].load_class("Model").hub_task)) == []


@pytest.mark.parametrize("name", list_bundled_models())
def test_bundled_card_is_valid_and_current(name):
    card = (list_bundled_models()[name] / CARD_NAME).read_text("utf-8")
    assert find_metadata_errors(card) == []
    assert upgrade_metadata(card, Manifest.read(list_bundled_models()[name]).about) == card


def test_card_settings_reject_unknown_language(tmp_path):
    recipe = {"task": "tagging", "data": {"source": write_tagging_data(tmp_path, 20)}, "card": {"language": "de, en"}}
    with pytest.raises(rnnhub.RnnhubError, match=r"'de, en' for card.language: expected an ISO 639 code"):
        rnnhub.train(recipe, tmp_path / "out")


@pytest.fixture
def model_directory(tmp_path):
    return shutil.copytree(TESTS_DIRECTORY / "hub" / "format_1" / "tagger", tmp_path / "model")


def test_push_upgrades_earlier_card_and_keeps_edits(hub, client, model_directory):
    config = json.loads((model_directory / CONFIG_NAME).read_bytes())
    config["about"] |= {"language": "en-GB", "license": "Apache 2.0"}
    (model_directory / CONFIG_NAME).write_text(json.dumps(config))
    card = (model_directory / CARD_NAME).read_text("utf-8").replace("sentences-0.conll", "my sentences.conll")
    card = card.replace("license: unknown", "language: en-GB\nlicense: Apache 2.0\ntags: [mine]") + "\nMy notes.\n"
    (model_directory / CARD_NAME).write_text(card, "utf-8")
    assert len(find_metadata_errors(card)) == 3

    assert client(run_cli, "push", "model", "me/model").status == 0
    pushed = ModelCard(hub.repos["me/model"].files[CARD_NAME].decode())
    assert (pushed.data.language, pushed.data.license, pushed.data.tags) == ("en", "apache-2.0", ["mine"])
    assert pushed.data.eval_results[0].dataset_type == "my-sentences.conll"
    assert pushed.text == ModelCard(card).text.replace('("tagger")', '("me/model")')
    assert (model_directory / CARD_NAME).read_text("utf-8") == card


@pytest.mark.parametrize(
    ("original", "replacement", "field"),
    [
        ("type: sentences-0.conll", "type: my sentences", "dataset.type"),
        ("license: unknown", "license: MIT", "license"),
        ("license: unknown", "license: other\nlicense_name: My Terms", "license_name"),
        ("license: unknown", "language: en-GB", "language"),
        ("license: unknown", "datasets: [my orders]", "datasets"),
        ("license: unknown", "base_model: ./runs/base", "base_model"),
        ("- type: f1", "- name: f1", "metrics.type"),
    ],
)
def test_mock_hub_rejects_invalid_edit(hub, client, model_directory, original, replacement, field):
    path = model_directory / CARD_NAME
    path.write_text(path.read_text("utf-8").replace(original, replacement), "utf-8")
    outcome = client(run_cli, "push", "model", "me/model")
    assert (outcome.status, f'"{field}" must be' in outcome.err) == (1, True)
    assert CARD_NAME not in hub.repos["me/model"].files
