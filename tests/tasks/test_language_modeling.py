import itertools
import json
import math
import re

import datasets
import pytest
import torch
import torch.nn.functional as F

import rnnhub
from rnnhub.nn.cells import list_cells
from rnnhub.tasks.language_modeling import pipeline
from rnnhub.tasks.language_modeling.model import LanguageModelingModel
from rnnhub.tasks.language_modeling.perplexity import count_text_units
from tests.helpers import (
    fit_tiny_module,
    get_tiny_model_directory,
    has_converged,
    make_data_module,
    make_tiny_module,
    make_verses,
    run_cli,
    write_csv,
    write_jsonl,
    write_language_modeling_data,
    write_lines,
)

TASK = "language_modeling"


@pytest.fixture(scope="module")
def generate():
    return rnnhub.pipeline(get_tiny_model_directory(TASK))


def make_untrained_module(source, **settings):
    (module := make_tiny_module(TASK, **settings)).build_model(
        data := make_data_module(TASK, source, validation_fraction=0)
    )
    return module, data


@torch.no_grad()
def compute_reference_nll(model, text):
    """Return (NLL in nats, token count), computed with torch.nn.LSTM one token at a time."""
    lstm, table, state, nats = model.encoder.rnn.to_torch(), model.encoder.embedding.weight, None, 0.0
    (ids,) = model.tokenizer.encode_batch([f"\n{text}"])
    for token, next_token in itertools.pairwise(ids):
        output, state = lstm(table[token][None, None], state)
        nats -= (table @ output[0, 0] + model.bias).log_softmax(0)[next_token].item()
    return nats, len(ids) - 1


def test_perplexities_equal_reference_loop(tmp_path, generate):
    path = write_lines(tmp_path / "test.txt", [*make_verses(70, 3), "", "a naïve  cat"])  # several windows
    nats, tokens = compute_reference_nll(generate.model, text := path.read_text("utf-8"))
    expected = {
        "perplexity": math.exp(nats / tokens),
        "word_perplexity": math.exp(nats / (70 * 8 + 1 + 4)),
        "bits_per_character": nats / math.log(2) / len(text),
        "loss": nats / tokens,
        "rows": 72,
    }
    assert rnnhub.evaluate(get_tiny_model_directory(TASK), path) == pytest.approx(expected, rel=1e-4)


def test_score_includes_end_of_line_token(generate):
    texts = ["we saw the old cat too .", "we saw the cat old too .", "", "two\nlines"]
    nats, tokens = zip(*(compute_reference_nll(generate.model, f"{text}\n") for text in texts), strict=True)
    assert generate.score(texts) == pytest.approx([-each for each in nats], rel=1e-4)
    assert generate.perplexity(f"{texts[0]}\n", per="word") == generate.perplexity(texts[0], per="word")
    assert generate.score(texts[0]) > generate.score(texts[1])
    assert generate.perplexity(texts[3]) == pytest.approx(math.exp(nats[3] / tokens[3]), rel=1e-3)
    assert generate.perplexity(texts[3], per="word") == pytest.approx(math.exp(nats[3] / 4), rel=1e-3)
    assert rnnhub.pipeline(get_tiny_model_directory(TASK), precision="bfloat16").score(texts) == pytest.approx(
        generate.score(texts), rel=0.03
    )


def test_uniform_model_perplexity_equals_vocabulary_size(tmp_path):
    module, data = make_untrained_module(write_language_modeling_data(tmp_path), tokenizer="word")
    module.model.encoder.embedding.weight.data.zero_()
    module.model.bias.data.zero_()
    report = module.score(data, "train")
    assert [report["perplexity"], report["word_perplexity"]] == pytest.approx([module.model.tokenizer.size] * 2)


def test_loss_is_cross_entropy_plus_penalties(tmp_path):
    settings = {"activation_penalty": 2, "temporal_penalty": 1, "label_smoothing": 0.1, "embedding_size": 8}
    model = make_untrained_module(write_language_modeling_data(tmp_path), **settings)[0].model
    (ids, targets), lengths, expected = torch.randint(200, (2, 3, 6)), torch.tensor([6, 3, 1]), 0
    for row, length in enumerate(lengths):
        inputs = ids[None, row, :length], length[None]
        logits, output = model(*inputs)[0][0], model.encoder(*inputs)[0][0]
        expected += F.cross_entropy(logits, targets[row, :length], reduction="sum", label_smoothing=0.1)
        expected += (2 * output.square().sum() + (output[1:] - output[:-1]).square().sum()) / 16
    actual = model.compute_loss(ids, lengths, targets)[0]
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, list(model.parameters()))] for x in (actual, expected)))


def test_output_layer_skips_padding(tmp_path):
    model, rows = make_untrained_module(write_language_modeling_data(tmp_path))[0].model, []
    model.projection.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1]))
    ids, targets = torch.randint(200, (2, 3, 6))
    for lengths in torch.tensor([[6, 0, 1], [6, 6, 6], [0, 0, 0]]):
        model.compute_loss(ids, lengths, targets)[0].backward()
        assert torch.equal(model.compute_token_nll(ids, lengths, targets)[0].count_nonzero(1), lengths)
    assert rows == [(7,), (7,), (18,), (18,), (0,), (0,)]


@pytest.mark.parametrize("cell", list_cells())
def test_windows_with_carried_state_equal_single_window(tmp_path, cell):
    module, data = make_untrained_module(path := write_language_modeling_data(tmp_path, 9), cell=cell)
    data = make_data_module(TASK, path, validation_fraction=0, batch_size=2, window=5)
    batches, losses = list(data.create_loader("train", module.model, training=True)), []
    for batch in batches:
        losses.append(module.compute_loss(batch))
        module.score(data, "train")  # must not modify the carried training state
    joined = [torch.cat([batch[name] for batch in batches], 1) for name in ("ids", "targets")]
    expected, _ = module.model.compute_loss(joined[0], sum(batch["ids_lengths"] for batch in batches), joined[1])
    torch.testing.assert_close(sum(losses), expected)
    torch.testing.assert_close(module.compute_loss(batches[0]), losses[0])  # a new epoch resets the state


def test_training_converges_with_random_windows(tmp_path):
    module = fit_tiny_module(
        TASK, write_language_modeling_data(tmp_path, 400), 10, {"partition": "random", "window": 24}
    )
    assert has_converged(
        module.score(make_data_module(TASK, {"test": write_language_modeling_data(tmp_path, 50, 1)}), "test")
    )


def test_generation_matches_transformers_format_and_respects_max_lines(generate):
    expected = [{"generated_text": "Bo met the red dog now ."}]
    assert generate("Bo met the red dog", temperature=0, max_lines=1) == expected
    assert generate(["Bo met the red dog"] * 2, top_k=1, max_lines=1) == [expected, expected]
    assert generate("Bo met the red dog", temperature=0, max_new_tokens=1) == [
        {"generated_text": "Bo met the red dog now"}
    ]
    assert generate("", temperature=0, max_lines=3)[0]["generated_text"].count("\n") == 2
    assert len(list(generate.stream("", temperature=0, max_new_tokens=99))) == 99


def test_do_sample_false_disables_sampling(generate):
    assert generate("", do_sample=False) == generate("", temperature=0) != generate("", do_sample=True)


def test_pipeline_accepts_transformers_options(generate):
    prompts = ["we saw", "Bo met the red"]
    for prompt, results in zip(prompts, generate(prompts, max_length=9), strict=True):
        assert results == generate(prompt, max_new_tokens=9 - len(generate.model.tokenizer.encode_batch([prompt])[0]))
    assert generate("we", max_length=3, max_new_tokens=50, top_k=0) == generate("we")
    assert generate("we", return_full_text=False) == [{"generated_text": "".join(generate.stream("we"))}]
    multiple_results = generate(prompts, num_return_sequences=3)
    assert multiple_results == [generate(prompt, num_return_sequences=3) for prompt in prompts]
    assert [results[:1] for results in multiple_results] == generate(prompts)
    assert len({result["generated_text"] for results in multiple_results for result in results}) == 6


def test_cli_accepts_generation_options(generate):
    command = (
        "predict",
        get_tiny_model_directory(TASK),
        "we",
        "decoding.max_new_tokens=3",
        "decoding.num_return_sequences=2",
    )
    results = generate("we", max_new_tokens=3, num_return_sequences=2)
    assert json.loads(run_cli(*command, "--json").out) == results
    assert run_cli(*command).out == " | ".join(result["generated_text"] for result in results) + "\n"
    assert "Did you mean 'decoding.top_k'" in run_cli(*command, "decoding.topk=1").err


@pytest.mark.parametrize("settings", [{}, {"ngram": 3}], ids=str)
def test_windowed_scoring_and_generation_equal_unwindowed(tmp_path, monkeypatch, generate, settings):
    if settings:
        module = rnnhub.LanguageModelingModule(**settings)
        module.build_model(rnnhub.LanguageModelingDataModule(write_language_modeling_data(tmp_path)))
        generate = rnnhub.pipeline(module.model)
    texts, widths = ["\n".join(make_verses(3)), "we saw", "", "Bo met the red"], []
    scores, outputs = generate.score(texts), generate(texts, max_new_tokens=5)
    monkeypatch.setattr(pipeline, "WINDOW", 3)
    for name in ("compute_token_nll", "compute_next_logits"):
        method = getattr(generate.model, name)
        monkeypatch.setattr(
            generate.model, name, lambda ids, *args, f=method: widths.append(ids.shape[1]) or f(ids, *args)
        )
    assert generate.score(texts) == pytest.approx(scores, rel=1e-4)
    assert generate(texts, max_new_tokens=5) == outputs
    assert max(widths) == 3


def test_pipeline_normalizes_crlf(generate):
    assert generate.score("we saw\r\nBo\r\n") == generate.score("we saw\nBo")
    assert list(generate.stream("we saw .\r\n")) == list(generate.stream("we saw .\n"))


def test_generation_ignores_trailing_space_in_prompt(generate):
    assert generate("Bo met the ") == generate("Bo met the")
    assert "Bo met the " + "".join(generate.stream("Bo met the ")) == generate("Bo met the")[0]["generated_text"]


@pytest.mark.parametrize("tokenizer", ["word", "character", "subword"])
def test_stream_equals_generation_and_omits_unknown_token(tmp_path, tokenizer):
    model = make_untrained_module(write_language_modeling_data(tmp_path), tokenizer=tokenizer)[0].model
    model.bias.data[model.tokenizer.unknown_id] = 50
    predict, prompts, options = (
        rnnhub.pipeline(model),
        ["we saw", "", "Ж \ud83d"],
        {"seed": 3, "max_lines": 4, "top_p": 0.9},
    )
    texts = [result["generated_text"] for (result,) in predict(prompts, **options)]
    assert texts == [prompt + "".join(predict.stream(prompt, **options)) for prompt in prompts]
    assert "<unk>" not in "".join(texts)
    assert predict(prompts, **options) != predict(prompts, **options | {"seed": 4})


def test_greedy_steps_equal_full_recomputation(tmp_path):
    model = make_untrained_module(write_language_modeling_data(tmp_path), tokenizer="character", tie_weights=False)[
        0
    ].model
    model.head.weight.data *= 100
    model.bias.data[model.tokenizer.unknown_id] = -1e4
    (ids,) = model.tokenizer.encode_batch(["\nwe"])
    for _ in range(20):
        ids.append(model(torch.tensor([ids]), torch.tensor([len(ids)]))[0][0, -1].argmax().item())
    (result,) = rnnhub.pipeline(model)("we", temperature=0, max_new_tokens=20)
    assert result["generated_text"] == "".join(model.tokenizer.decode_pieces(ids[1:]))


def test_stream_processes_each_token_once_and_restores_inference_mode():
    predict, widths = rnnhub.pipeline(get_tiny_model_directory(TASK)), []
    predict.model.encoder.rnn.register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    pieces = predict.stream("we saw", temperature=0, max_new_tokens=10**9)
    for _ in range(30):
        next(pieces)
    assert widths == [3] + [1] * 29
    assert not torch.is_inference_mode_enabled()


def test_source_formats_produce_same_token_stream(tmp_path, generate):
    lines = make_verses(20)
    sources = [
        write_lines(tmp_path / "a.txt", lines),
        write_csv(tmp_path / "a.csv", enumerate(lines), ["id", "text"]),
        write_jsonl(tmp_path / "a.jsonl", [{"text": "\n".join(lines)}]),
        datasets.Dataset.from_dict({"text": [f"{line}\n" for line in lines]}),
    ]
    (expected,) = generate.model.tokenizer.encode_batch([sources[0].read_text()])
    for source in sources:
        examples = make_data_module(TASK, source, validation_fraction=0).get_dataset("train", generate.model)
        assert examples.values["ids"].tolist() == expected
        assert examples.metadata["units"] == {"words": 160, "characters": len(sources[0].read_text())}


def test_single_file_holds_out_last_rows(tmp_path):
    data = make_data_module(TASK, write_lines(tmp_path / "a.txt", range(20)))
    assert list(data.iter_tokenizer_texts()) == [str(number) for number in range(18)]
    assert [record.text for record in data.iter_records("validation")] == ["18", "19"]


@pytest.mark.parametrize("settings", [{"tokenizer": "word"}, {"tokenizer": "character", "tie_weights": False}], ids=str)
def test_finetuning_keeps_weights_and_learns_new_tokens(tmp_path, settings):
    fit_tiny_module(TASK, write_language_modeling_data(tmp_path), **settings).save_pretrained(base := tmp_path / "base")
    source = write_lines(tmp_path / "new.txt", ["we saw жук ."] * 200)
    (module := rnnhub.LanguageModelingModule.from_pretrained(base)).build_model(make_data_module(TASK, source))
    for name, weight in rnnhub.from_pretrained(base).state_dict().items():
        assert torch.equal(module.model.state_dict()[name][: len(weight)], weight), name
    rnnhub.finetune(base, source, tmp_path / "out", {"optim.lr": 0.03, "trainer.max_epochs": 15})
    assert rnnhub.pipeline(tmp_path / "out")("we", temperature=0, max_lines=1) == [{"generated_text": "we saw жук ."}]


def test_scores_are_not_formatted_as_percentages(tmp_path):
    directory, path = get_tiny_model_directory(TASK), write_language_modeling_data(tmp_path, 30, 1)
    report = json.loads(run_cli("evaluate", directory, path, "--json").out)
    assert has_converged(report)
    assert run_cli("evaluate", directory, path).out.startswith(
        f"perplexity {report['perplexity']:.4f}   word_perplexity 1."
    )
    assert re.search(r"validation perplexity: 1\.\d{4}\n", run_cli("info", directory).out)
    card = (directory / "README.md").read_text("utf-8")
    assert re.search(r"\| perplexity \| 1\.\d{4} \|", card)
    assert "percent" not in card
    assert "for language modeling" in card


@pytest.mark.parametrize("settings", [{"bidirectional": True}, {"norm": "batch"}, {"embeddings": "a.txt"}], ids=str)
def test_config_rejects_settings_incompatible_with_generation(settings):
    with pytest.raises(rnnhub.RnnhubError, match=next(iter(settings))):
        LanguageModelingModel.config_class.parse(settings, "model")


def test_invalid_usage_raises_descriptive_error(tmp_path, generate):
    invalid_calls = {
        "Did you mean 'max_new_tokens'": lambda: generate("we", max_tokens=3),
        "for top_p": lambda: generate.stream("we", top_p=0),
        "must be one text": lambda: generate.stream(["we"]),
        "max_length=2 leaves none": lambda: generate("we saw the", max_length=2),
        "A stream is one text": lambda: generate.stream("we", num_return_sequences=2),
        "Unknown unit": lambda: generate.perplexity("we", per="line"),
        "has one row": lambda: fit_tiny_module(TASK, write_lines(tmp_path / "one.txt", ["we saw"])),
        "has no rows": lambda: rnnhub.evaluate(get_tiny_model_directory(TASK), write_lines(tmp_path / "none.txt", [])),
        "Its models are: .*lm-shakespeare": lambda: rnnhub.pipeline("text-generation"),
    }
    for message, call in invalid_calls.items():
        with pytest.raises(rnnhub.RnnhubError, match=message):
            call()


def test_count_text_units_counts_chinese_character_as_word():
    assert count_text_units("春眠，不 well 晓\nso") == {"words": 9, "characters": 15}
