"""Teacher outputs compared with transformers' pipelines, and rejection of unsupported teachers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rnnhub
from rnnhub.tasks.tagging.student import correct_attached_punctuation
from rnnhub.training.distillation import transformer as module
from rnnhub.training.distillation.passages import find_word_tokens
from rnnhub.workflows.teachers import load_teacher
from tests.exporting.exported import make_random_model
from tests.helpers import get_tiny_model_directory, run_cli, write_lines
from tests.training.distillation.teachers import (
    LABELS,
    POSITIONS,
    TAGS,
    add_pooling_config,
    build_bpe_tokenizer,
    copy_with_config,
    get_transformer_directory,
    make_texts,
    plan_distillation,
    save_transformer,
)

TEXTS = [*make_texts("classification", 6), "great", "Ada saw Zürich, it left!"]


@pytest.fixture(autouse=True)
def float32_on_cpu(monkeypatch):
    monkeypatch.setattr(module, "is_cpu_bfloat16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def compute_teacher_outputs(directory, texts):
    result = dict(load_teacher(str(directory))[1].iter_outputs(texts))
    return [result[index] for index in range(len(texts))]


def run_reference_model(directory, model_class, text):
    """Return the model's output for the unbatched `text`, and its tokens."""
    tokens = transformers.AutoTokenizer.from_pretrained(directory)(text, return_tensors="pt")
    with torch.no_grad():
        return model_class.from_pretrained(directory)(tokens["input_ids"]), tokens


@pytest.mark.parametrize("kind", ["bert", "decoder", "padded on the left"])
def test_classifier_teacher_matches_transformers_pipeline(tmp_path, kind):
    directory = get_transformer_directory("classification")
    if kind == "decoder":
        directory = save_transformer(tmp_path / "gpt", "GPT2ForSequenceClassification", pad_token_id=None)
    elif kind != "bert":
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, padding_side="left")
        config = transformers.XLNetConfig(
            vocab_size=len(tokenizer), d_model=16, n_layer=1, n_head=2, d_inner=16, id2label=dict(enumerate(LABELS))
        )
        config.initializer_range = 0.5
        transformers.XLNetForSequenceClassification(config).save_pretrained(directory := tmp_path / "xlnet")
        tokenizer.save_pretrained(directory)
    classify = transformers.pipeline("text-classification", str(directory), top_k=None, function_to_apply="none")
    for output, labels in zip(compute_teacher_outputs(directory, TEXTS), classify(TEXTS), strict=True):
        expected = {prediction["label"]: prediction["score"] for prediction in labels}
        assert dict(zip(LABELS, output.scores[0].tolist(), strict=True)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token"])
def test_encoder_teacher_follows_pooling_config(tmp_path, pooling):
    directory = add_pooling_config(copy_with_config("embedding", tmp_path / "encoder"), pooling)
    for text, output in zip(TEXTS[-3:], compute_teacher_outputs(directory, TEXTS[-3:]), strict=True):
        (states,) = run_reference_model(directory, transformers.AutoModel, text)[0].last_hidden_state
        vector = states.mean(0) if pooling == "mean_tokens" else states[0]
        torch.testing.assert_close(output.scores[0], vector / vector.norm())


def test_bfloat16_teacher_is_close_to_float32(monkeypatch):
    exact = torch.cat(
        [output.scores for output in compute_teacher_outputs(get_transformer_directory("embedding"), TEXTS)]
    )
    monkeypatch.setattr(module, "is_cpu_bfloat16_supported", lambda: True)
    rounded = torch.cat(
        [output.scores for output in compute_teacher_outputs(get_transformer_directory("embedding"), TEXTS)]
    )
    assert 0 < (exact - rounded).abs().max() < 0.02


def test_long_text_is_covered_by_tagger_and_truncated_by_classifier():
    text = " ".join(["we saw Ada"] * POSITIONS)
    (tagged, _), (classified,) = (
        compute_teacher_outputs(get_transformer_directory("tagging"), [text, "a"]),
        compute_teacher_outputs(get_transformer_directory("classification"), [text]),
    )
    assert [text[start:end] for start, end in tagged.offsets] == text.split()
    assert len(tagged.scores) == len(tagged.hidden_states) == 3 * POSITIONS
    assert len(classified.offsets) == POSITIONS - 2


@pytest.mark.parametrize("student", ["the teacher's", "word", "character"])
@pytest.mark.parametrize("build_tokenizer", [None, build_bpe_tokenizer])
def test_word_target_comes_from_teacher_token_at_its_start(tmp_path, build_tokenizer, student):
    directory = save_transformer(
        tmp_path / "teacher", "BertForTokenClassification", TAGS, build_tokenizer and build_tokenizer()
    )
    text = "  O'Hara saw  Zürich, U.S. and Oslo"
    words = {2: "O", 3: "'", 4: "Hara", 9: "saw", 14: "Zürich", 20: ",", 22: "U", 23: ".", 24: "S", 25: "."}
    words |= {27: "and", 31: "Oslo"}
    settings = {} if student == "the teacher's" else {"model.embeddings": None, "model.tokenizer": student}
    student_module, data = plan_distillation(
        directory, write_lines(tmp_path / "a.txt", [text, *make_texts("tagging", 9)]), **settings
    )
    (teacher_output,), (encoding,) = (
        data.teacher_cache.iter_outputs([[text]], ""),
        student_module.model.tokenizer.encode_with_offsets([text]),
    )
    assert {start: text[start:end] for start, end in encoding.get_word_offsets()} == words

    result, tokens = run_reference_model(directory, transformers.AutoModelForTokenClassification, text)
    logits = result.logits[0, [tokens.char_to_token(start) for start in words]]
    expected = logits.softmax(-1)[:, [TAGS.index(tag) for tag in ("O", "B-LOC", "B-PER", "I-LOC", "I-PER")]]
    correct_attached_punctuation(expected := expected.numpy(force=True), encoding)
    example = student_module.build_example(teacher_output, encoding)
    np.testing.assert_allclose(torch.from_numpy(example["targets"]).float().softmax(-1), expected, atol=3e-3)
    teacher_indices = [tokens.char_to_token(start) for start, _ in encoding.token_offsets]
    assert len(example["hints"]) == len(encoding.ids)
    assert all(
        k is None or (hint == teacher_output.hints[k - 1]).all()
        for k, hint in zip(teacher_indices, example["hints"], strict=True)
    )


@pytest.mark.parametrize("build_tokenizer", [None, build_bpe_tokenizer])
def test_find_word_tokens_supports_wordpiece_and_bpe(tmp_path, build_tokenizer):
    directory = save_transformer(
        tmp_path / "teacher", "BertForSequenceClassification", backend=build_tokenizer and build_tokenizer()
    )
    expected = transformers.AutoTokenizer.from_pretrained(directory)("the great lovely")["input_ids"][1:-1]
    result = find_word_tokens(load_teacher(str(directory))[1].get_token_embeddings()[0])
    assert [result[word] for word in ("the", "great", "lovely")] == expected


def test_rnnhub_teacher_matches_its_pipeline():
    directory = get_tiny_model_directory("classification")
    for output, labels in zip(
        compute_teacher_outputs(directory, TEXTS), rnnhub.pipeline(directory)(TEXTS, top_k=None), strict=True
    ):
        expected = [prediction["score"] for prediction in sorted(labels, key=lambda prediction: prediction["label"])]
        assert output.scores[0].softmax(-1).tolist() == pytest.approx(expected, abs=1e-5)


def make_file_remover(file):
    def write_teacher(directory):
        (copy_with_config("classification", directory) / file).unlink()

    return write_teacher


def write_headless_teacher(directory):
    path = copy_with_config("classification", directory) / "model.safetensors"
    save_file({name: value for name, value in load_file(path).items() if "classifier" not in name}, path)


def make_file_corrupter(file):
    return lambda directory: (copy_with_config("classification", directory) / file).write_text("{")


def make_config_editor(**config):
    return lambda directory: copy_with_config("classification", directory, **config)


def make_label_editor(*labels, task="classification"):
    return lambda directory: copy_with_config(task, directory, id2label=dict(enumerate(labels)), label2id=None)


REMOTE_CODE_CONFIG = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Model"}}
UNSUPPORTED_TEACHERS = {
    "it is a BertForMaskedLM": make_config_editor(architectures=["BertForMaskedLM"]),
    "it is a regression model": make_config_editor(problem_type="regression"),
    "it classifies text pairs": make_label_editor("ENTAILMENT", "neutral", "contradiction"),
    "duplicate labels": make_label_editor("a", "a", "b"),
    "'PER' does not fit the BIO scheme": make_label_editor("O", "B-PER", "I-PER", "B-LOC", "PER", task="tagging"),
    "span tags have no labels": make_label_editor("O", "B", "M", "E", "S", task="tagging"),
    "both an encoder and a decoder": make_config_editor(is_encoder_decoder=True),
    "it is quantized": make_config_editor(quantization_config={"quant_method": "fp8"}),
    "it has a Dense module": lambda directory: add_pooling_config(
        copy_with_config("embedding", directory), modules=["Pooling", "Dense"]
    ),
    "neither mean nor cls": lambda directory: add_pooling_config(
        copy_with_config("embedding", directory), "max_tokens"
    ),
    "its weights lack classifier.bias": write_headless_teacher,
    "no file named model.safetensors": make_file_remover("model.safetensors"),
    "tokenizer": make_file_remover("tokenizer.json"),
    "cannot read config.json": make_file_remover("config.json"),
    "corrupt config.json": make_file_corrupter("config.json"),
    "header": make_file_corrupter("model.safetensors"),
    "requires remote code": make_config_editor(model_type="own", **REMOTE_CODE_CONFIG),
    "never executed": make_config_editor(architectures=["OwnForSequenceClassification"], **REMOTE_CODE_CONFIG),
    "translation cannot be distilled": lambda directory: make_random_model("translation").save_pretrained(directory),
}


@pytest.mark.parametrize("reason", UNSUPPORTED_TEACHERS)
def test_unsupported_teacher_is_rejected_without_running_its_code(tmp_path, reason):
    UNSUPPORTED_TEACHERS[reason](directory := tmp_path / "teacher")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    outcome = run_cli(
        "distill", directory, write_lines(tmp_path / "a.csv", ["text", *TEXTS[:3]]), "--out", tmp_path / "out"
    )
    (line,) = outcome.err.splitlines()
    assert (outcome.status, outcome.out) == (1, "")
    assert reason in line
    assert not (tmp_path / "out").exists()
    assert not (tmp_path / "ran").exists()


def test_teacher_loads_no_remote_tokenizer_or_kernel(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel", lambda *_, **__: pytest.fail("fetched"))
    directory = copy_with_config("classification", tmp_path / "teacher", attn_implementation="owner/kernel")
    settings = json.loads((directory / "tokenizer_config.json").read_bytes())
    settings["auto_map"] = {"AutoTokenizer": [None, "own.Tokenizer"]}
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n")
    torch.testing.assert_close(
        compute_teacher_outputs(directory, TEXTS),
        compute_teacher_outputs(get_transformer_directory("classification"), TEXTS),
    )
    assert not (tmp_path / "ran").exists()


def test_teacher_must_match_recipe(tmp_path):
    source = write_lines(tmp_path / "a.txt", TEXTS)
    with pytest.raises(rnnhub.RnnhubError, match="is a teacher for classification, not for tagging"):
        plan_distillation(get_transformer_directory("classification"), source, task="tagging")
    with pytest.raises(rnnhub.RnnhubError, match="a base or a teacher, not both"):
        plan_distillation(get_transformer_directory("classification"), source, base="ner-en")
    with pytest.raises(rnnhub.RnnhubError, match="a name or a directory, not a Linear"):
        rnnhub.distill(torch.nn.Linear(1, 1), source, tmp_path / "out")
