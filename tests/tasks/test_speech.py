import collections
import csv
import io
import json
import logging
import pickle
import threading

import jiwer
import numpy as np
import pytest
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.data.loading.dataset import unpad_column
from rnnhub.tasks.speech import chunking
from rnnhub.tasks.speech.metrics import ErrorRates
from rnnhub.tasks.speech.model import SpeechConfig, SpeechModel
from rnnhub.text.transcripts import TranscriptTokenizer
from tests.helpers import (
    LETTER_SECONDS,
    encode_wav,
    fit_tiny_module,
    get_tiny_config,
    get_tiny_model_directory,
    get_tiny_settings,
    make_data_module,
    make_tiny_module,
    make_utterances,
    run_cli,
    synthesize_speech,
    write_csv,
    write_lines,
    write_speech,
    write_speech_data,
)

TRANSCRIPT = "ab ca cb"
WORDS = st.lists(st.sampled_from(["a", "ab", "ba", "bab"]), max_size=30).map(" ".join)


def make_raw_input(samples, rate=16_000):
    return {"raw": samples, "sampling_rate": rate}


def make_untrained_model(**settings):
    config = SpeechConfig.parse(get_tiny_config("speech") | settings)
    return SpeechModel(config, TranscriptTokenizer.from_transcripts(["abc"], True, False)).eval()


def build_module_and_data(source, **settings):
    module, data = (
        make_tiny_module("speech"),
        make_data_module("speech", source, **{"validation_fraction": 0} | settings),
    )
    module.build_model(data)
    return module, data


def collect_epoch(module, data, epoch=0):
    """Return the (transcript, features) pair of each row in the training epoch."""
    rows = []
    for batch in data.create_loader("train", module.model, training=True, get_position=lambda: (epoch, 0)):
        texts = ["".join(module.model.tokenizer.tokens[i] for i in ids) for ids in unpad_column(batch, "targets")]
        rows += [(t, f[:n]) for t, f, n in zip(texts, batch["features"], batch["features_lengths"], strict=True)]
    return rows


@pytest.fixture(scope="module")
def asr():
    return rnnhub.pipeline(get_tiny_model_directory("speech"))


@pytest.fixture(scope="module")
def causal(tmp_path_factory):
    torch.manual_seed(0)
    source = write_speech_data(tmp_path_factory.mktemp("causal"), 200)
    return rnnhub.pipeline(
        fit_tiny_module("speech", source, 6, {"silence_share": 0.1}, bidirectional=False, lookahead=2).model
    )


@pytest.fixture(scope="module")
def single_word_language_model(tmp_path_factory):
    """The directory of a language model whose only word is "ba"."""
    directory = tmp_path_factory.mktemp("lm")
    data = {"source": write_lines(directory / "ba.txt", ["ba", "ba ba", "ba ba ba"] * 50), "validation_fraction": 0}
    rnnhub.train(
        {"task": "language_modeling", "model": {"ngram": 2, "tokenizer": "word"}, "data": data}, directory / "lm"
    )
    return directory / "lm"


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4))
def test_error_rates_equal_jiwer(pairs):
    hypotheses, references = map(list, zip(*pairs, strict=True))
    (metric := ErrorRates()).update(hypotheses, references, 0, 0)
    scores = metric.compute()
    assert (scores["wer"], scores["cer"]) == pytest.approx(
        (jiwer.wer(references, hypotheses), jiwer.cer(references, hypotheses))
    )


@pytest.mark.parametrize(
    ("text", "plain"),
    [("“It’s 5%,” he said -- E\u0301h?", "it's 5% he said éh"), ("你好，世界。", "你好世界"), ("dogs' ' x", "dogs' x")],
)
def test_normalize_text_removes_case_and_punctuation_unless_configured(text, plain):
    assert TranscriptTokenizer.from_transcripts([text], True, False).normalize_text(text) == plain
    assert TranscriptTokenizer.from_transcripts([text], False, True).normalize_text(" Yes,  Bo. ") == "Yes, Bo."


def test_pipeline_returns_transformers_format_for_all_input_types(asr, tmp_path):
    samples = synthesize_speech(TRANSCRIPT)
    (path := tmp_path / "said.wav").write_bytes(encode_wav(samples))
    stereo = (np.stack([soxr.resample(samples, 16_000, 44_100)] * 2, 1) * 2**15).astype(np.int16)
    forms = [
        path,
        str(path),
        path.read_bytes(),
        make_raw_input(torch.from_numpy(samples)),
        make_raw_input(stereo, 44_100),
    ]
    assert [asr(form) for form in [*forms, io.BytesIO(path.read_bytes())]] == [{"text": TRANSCRIPT}] * 6
    assert asr([*forms, make_raw_input([])]) == [{"text": TRANSCRIPT}] * 5 + [{"text": ""}]


def test_timestamps_and_alignment_match_word_times(asr):
    timed = asr(make_raw_input(synthesize_speech(TRANSCRIPT)), return_timestamps="word")
    assert asr.align(make_raw_input(synthesize_speech(TRANSCRIPT)), "Ab, CA cb!") == timed
    assert [chunk["text"] for chunk in timed["chunks"]] == TRANSCRIPT.split()
    for index, chunk in enumerate(timed["chunks"]):
        assert chunk["timestamp"] == pytest.approx(np.array([3 * index, 3 * index + 2]) * LETTER_SECONDS, abs=0.1)
    assert asr.align(make_raw_input(synthesize_speech(TRANSCRIPT)), "ba ba")["text"] == "ba ba"


@pytest.mark.parametrize("bidirectional", [True, False])
def test_log_probabilities_are_batch_and_gain_invariant(bidirectional):
    model, features, lengths = (
        make_untrained_model(bidirectional=bidirectional),
        torch.randn(4, 50, 16) - 12,
        [50, 31, 1, 0],
    )
    for row, length in enumerate(lengths):
        features[row, length:] = torch.nan
    batched, steps = model(features, lengths)
    assert steps.tolist() == [17, 11, 1, 0]
    for row, length in enumerate(lengths[:3]):
        unbatched, _ = model(features[None, row, :length] + 3)
        torch.testing.assert_close(unbatched[0], batched[row, : steps[row]], rtol=0, atol=1e-4)


def test_causal_model_uses_configured_lookahead():
    model, features = make_untrained_model(bidirectional=False, lookahead=2), torch.randn(1, 60, 16)
    changed = torch.cat([features[:, :30], 5 + torch.randn(1, 30, 16)], 1)
    differs = (model(features)[0] - model(changed)[0]).abs().amax(2)[0] > 1e-6
    assert differs.nonzero()[0].item() == 30 // 3 - 2


@given(st.lists(st.integers(0, 9), max_size=8), st.sampled_from([0, 3]), st.sampled_from(["lstm", "gru"]))
@torch.no_grad()
def test_causal_chunked_encoding_equals_full_pass(sizes, lookahead, cell):
    model, features = (
        make_untrained_model(bidirectional=False, lookahead=lookahead, cell=cell),
        3 * torch.randn(sum(sizes), 16),
    )
    parts = np.concatenate(list(chunking.encode_chunks(model, [block.numpy() for block in features.split(sizes)])))
    unchunked, steps = model(torch.cat([features, torch.zeros(1, 16)])[None], [len(features)])
    np.testing.assert_allclose(parts, unchunked[0, : steps[0]], atol=1e-4)


@pytest.mark.parametrize(("rate", "size"), [(16_000, 7), (16_000, 10**6), (44_100, 1000)])
@pytest.mark.parametrize("options", [{}, {"num_beams": 4}], ids=str)
def test_stream_equals_offline_transcript(causal, rate, size, options):
    samples, options = (
        soxr.resample(synthesize_speech(TRANSCRIPT), 16_000, rate),
        options | {"return_timestamps": "word"},
    )
    stream = causal.stream(rate, **options)
    partials = [stream.feed(samples[start : start + size])["text"] for start in range(0, len(samples), size)]
    assert partials[-1].startswith("ab ca")
    assert (final := stream.finish()) == causal(make_raw_input(samples, rate), **options)
    assert final["text"] == TRANSCRIPT
    with pytest.raises(rnnhub.RnnhubError, match="is finished"):
        stream.feed(samples)


def test_silence_and_stationary_noise_yield_empty_transcript(causal):
    noise = np.random.default_rng(0).normal(0, 0.01, 32_000)
    assert causal([make_raw_input(np.zeros(32_000)), make_raw_input(noise)]) == [{"text": ""}] * 2
    assert causal.stream().finish() == {"text": ""}


@pytest.mark.parametrize("kind", ["asr", "causal"])
def test_long_recording_is_windowed_without_lost_or_repeated_words(request, tmp_path, monkeypatch, kind):
    pipeline, transcript, longest = request.getfixturevalue(kind), " ".join(make_utterances(170)), [0]
    compute_log_probs = SpeechModel._compute_log_probs

    def record_frame_count(self, frames, *args):
        longest[0] = max(longest[0], frames.shape[1])
        return compute_log_probs(self, frames, *args)

    monkeypatch.setattr(SpeechModel, "_compute_log_probs", record_frame_count)
    short, long = pipeline(
        [make_raw_input(synthesize_speech("ab")), make_raw_input(synthesize_speech(transcript))],
        return_timestamps="word",
    )
    assert (short["text"], long["text"]) == ("ab", transcript)
    assert long["chunks"][-1]["timestamp"][1] == pytest.approx(len(transcript) * LETTER_SECONDS, abs=0.15)
    pipeline.model.save_pretrained(tmp_path / "model")
    assert rnnhub.evaluate(tmp_path / "model", write_speech(tmp_path / "long.parquet", [transcript, "ab"]))["wer"] == 0
    assert longest[0] <= chunking.WINDOW_FRAMES + 10 < len(transcript) * LETTER_SECONDS * 100 / 4


def make_silence(seconds):
    return np.random.default_rng(1).normal(0, 1e-5, round(16_000 * seconds)).astype(np.float32)


@pytest.mark.parametrize(("pause", "phrases"), [(0.5, 60), (4, 2), (25, 3)])
def test_pause_splitting_keeps_phrases_and_timestamps(asr, tmp_path, pause, phrases):
    utterances = make_utterances(phrases)
    pieces = [piece for text in utterances for piece in (make_silence(pause), synthesize_speech(text))] + [
        make_silence(pause)
    ]
    audio, starts, text = np.concatenate(pieces), np.cumsum([*map(len, pieces)])[:-1:2] / 16_000, " ".join(utterances)
    first_word_indices = np.cumsum([0, *(len(each.split()) for each in utterances[:-1])])
    batch = asr(
        [make_raw_input(synthesize_speech("ab")), make_raw_input(audio), make_raw_input(synthesize_speech("ca"))],
        return_timestamps=True,
    )
    assert [result["text"] for result in batch] == ["ab", text, "ca"]
    for result in (
        batch[1],
        asr(make_raw_input(audio), return_timestamps=True, num_beams=4),
        asr.align(make_raw_input(audio), text),
    ):
        assert [result["chunks"][first]["timestamp"][0] for first in first_word_indices] == pytest.approx(
            starts, abs=0.35
        )
    data = write_speech(tmp_path / "paused.parquet", [{"text": text, "audio": encode_wav(audio)}])
    assert rnnhub.evaluate(get_tiny_model_directory("speech"), data)["wer"] == 0


@torch.no_grad()
def test_phrase_encoding_is_independent_of_other_phrases_and_chunking():
    model, random = make_untrained_model(), np.random.default_rng(0)
    features = random.normal(-10, 1, (5000, 16)).astype(np.float32)
    features[np.arange(5000) % 300 >= 240] = -20
    louder = features + (np.arange(5000) < 240)[:, None] * np.linspace(0, 3, 16, dtype=np.float32)
    unchunked, pieces, changed = (
        np.concatenate(list(chunking.encode_chunks(model, blocks)))
        for blocks in ([features], np.array_split(features, 37), [louder])
    )
    assert len(unchunked) == -(-5000 // 3)
    np.testing.assert_array_equal(unchunked, pieces)
    np.testing.assert_array_equal(unchunked[100:], changed[100:])
    assert not np.allclose(unchunked[:80], changed[:80])


def test_list_input_is_loaded_in_threads_in_order_with_bounded_prefetch(asr, monkeypatch):
    utterances, threads, load = make_utterances(30), [], type(asr)._load_input
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(
        type(asr), "_load_input", lambda *arguments: threads.append(threading.get_ident()) or load(*arguments)
    )
    files = [encode_wav(synthesize_speech(text)) for text in utterances]
    assert [result["text"] for result in asr(files)] == utterances
    assert threading.get_ident() not in threads
    with pytest.raises(rnnhub.RnnhubError, match="Input 1 is damaged"):
        asr([files[0], b"text", None, *files])
    assert len(threads) < len(files) + 12
    threads.clear()
    assert asr([io.BytesIO(files[0])] * 2) == list(asr(iter(files[:1] * 2))) == [{"text": utterances[0]}] * 2
    assert set(threads) == {threading.get_ident()}


def test_language_model_and_hot_words_bias_transcript(asr, single_word_language_model, tmp_path):
    audio, fusion_options = encode_wav(synthesize_speech("ca")), {"lm_weight": 20, "beam_margin": 200, "num_beams": 64}
    assert asr(audio) == {"text": "ca"}
    for model in (
        single_word_language_model,
        str(single_word_language_model),
        rnnhub.from_pretrained(single_word_language_model),
    ):
        assert asr(audio, language_model=model, **fusion_options) == {"text": "ba"}
    assert pickle.loads(pickle.dumps(asr))(audio) == {"text": "ca"}
    for words in (["CB"], "cb", None):
        assert ("cb" in asr(audio, hot_words=words, hot_word_boost=30, beam_margin=200)["text"]) == bool(words)

    (path := tmp_path / "ca.wav").write_bytes(audio)
    overrides = [
        f"decoding.{key}={value}"
        for key, value in (fusion_options | {"language_model": single_word_language_model}).items()
    ]
    assert run_cli("predict", get_tiny_model_directory("speech"), path, *overrides).out == "ba\n"
    data = write_speech(tmp_path / "data.parquet", [{"text": "ba", "audio": audio}])
    reports = [
        run_cli("evaluate", get_tiny_model_directory("speech"), data, "--json", *extra_arguments).out
        for extra_arguments in ([], overrides)
    ]
    assert [json.loads(report)["wer"] for report in reports] == [1, 0]


def test_cli_accepts_paths_as_arguments_lines_or_table(tmp_path):
    paths = [tmp_path / f"{text}.wav" for text in ("ab", "ca ba")]
    for path in paths:
        path.write_bytes(encode_wav(synthesize_speech(path.stem)))
    command, lines = ("predict", get_tiny_model_directory("speech")), write_lines(tmp_path / "paths.txt", paths)
    results = (
        run_cli(*command, *paths),
        run_cli(*command, "--input", lines),
        run_cli(*command, stdin=lines.read_bytes()),
    )
    assert [result.out for result in results] == ["ab\nca ba\n"] * 3
    table = write_csv(tmp_path / "clips.csv", [("ca ba.wav", "0.27")], ("file_name", "offset"))
    (row,) = csv.DictReader(io.StringIO(run_cli(*command, "--input", table, "decoding.return_timestamps=word").out))
    assert (row["file_name"], row["predicted_text"], row["predicted_words"][:6]) == ("ca ba.wav", "ba", "ba [0.")
    for name, data in {"predict": "a text", "evaluate": lines}.items():
        assert (
            "decoding.num_beams" in run_cli(name, get_tiny_model_directory("tagging"), data, "decoding.num_beams=2").err
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda asr: asr(np.zeros(100)), "need their rate"),
        (lambda asr: asr([0.1, 0.2]), "Input 0 is not a recording"),
        (lambda asr: asr(None), "must be a recording"),
        (lambda asr: asr([make_raw_input([]), b"text"]), "Input 1 is damaged"),
        (lambda asr: asr([make_raw_input([]), {"bytes": b"text", "path": "a.wav"}]), "Input 1 is damaged"),
        (lambda asr: asr(make_raw_input((synthesize_speech("a") * 2**15).astype(np.int32))), "Give them as int16"),
        (lambda asr: asr(np.zeros(100), sampling_rate=8000), "need their rate"),
        (lambda asr: asr(make_raw_input([]), chunk_length_s=30), "always read in parts"),
        (lambda asr: asr("missing.wav"), "Cannot read missing.wav"),
        (lambda asr: asr(make_raw_input([]), return_timestamps="char"), "return_timestamps"),
        (lambda asr: asr(make_raw_input([]), beams=2), "Did you mean 'num_beams'"),
        (lambda asr: asr(make_raw_input([]), language_model=[]), "a name, a directory"),
        (
            lambda asr: asr(make_raw_input([]), language_model=get_tiny_model_directory("speech")),
            "not a language model",
        ),
        (lambda asr: asr.align(make_raw_input(synthesize_speech("a")), TRANSCRIPT), "too short"),
        (lambda asr: asr.align(make_raw_input(synthesize_speech(TRANSCRIPT)), "xy"), "cannot write"),
        (lambda asr: asr.stream(), "needs a causal model"),
    ],
)
def test_invalid_input_raises_descriptive_error(asr, call, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        call(asr)


def test_untrainable_clips_are_reported_and_still_scored(tmp_path, caplog):
    short = {"text": "aa", "audio": encode_wav(synthesize_speech("a")[:960])}  # two steps, and a repeat needs three
    rows = [*make_utterances(8), short, short, {"text": "", "audio": encode_wav(np.zeros(0))}, "ab " * 9 + "ab"]
    with caplog.at_level(logging.WARNING):
        module, data = build_module_and_data(
            write_speech(tmp_path / "clips.parquet", rows), max_seconds=2, silence_share=0
        )
        assert sorted(text for text, _ in collect_epoch(module, data)) == sorted(make_utterances(8))
    assert "3 clips are too short for their transcripts" in caplog.text
    assert "1 clips are longer than data.max_seconds=2" in caplog.text
    report = module.score(data, "train")
    assert report["rows"] == 12
    assert np.isfinite(report["loss"])
    with pytest.raises(rnnhub.RnnhubError, match="No clip of short.parquet can be trained on: clips are too short"):
        collect_epoch(*build_module_and_data(write_speech(tmp_path / "short.parquet", [short])))


def test_mix_applies_weights_joins_clips_and_is_seeded_by_epoch(tmp_path):
    punctuated = {"text": "Cb.", "audio": encode_wav(synthesize_speech("cb"))}
    first, second, third = (
        write_speech(tmp_path / f"{i}.parquet", rows)
        for i, rows in enumerate(
            [["ab"] * 10, ["ca", punctuated] * 5 + ["ab ca"], ["é" + "ab"[i % 2] for i in range(20)]]
        )
    )
    mix = [
        {"source": second, "weight": 3, "only_words": ["ca", "cb"]},
        {"source": third, "weight": 0.5, "joined_clips": 2},
    ]
    module, data = build_module_and_data(first, mix=mix, silence_share=0.1)
    rows = collect_epoch(module, data)
    transcript_counts = collections.Counter(text.replace("éb", "éa") for text, _ in rows)
    assert transcript_counts == {"ab": 10, "ca": 15, "cb": 15, "éa": 5, "éa éa": 5, "": 5}

    def sum_features(epoch):
        return sorted(frames.sum().item() for _, frames in collect_epoch(module, data, epoch))

    assert sum_features(0) == sum_features(0) != sum_features(1)


def test_mix_scores_each_corpus_and_card_omits_paths(tmp_path):
    voices = [{"text": text, "speaker": f"s{row % 2}"} for row, text in enumerate(make_utterances(12))]
    second = write_speech(tmp_path / "second.parquet", voices)
    entry = {"source": second, "test": second, "skip_speakers": {"train": ["s1"]}, "only_speakers": {"test": ["s1"]}}
    recipe = {
        "task": "speech",
        "data": {"source": write_speech_data(tmp_path, 30), "mix": [entry | {"validation_fraction": 0}]},
    }
    settings = get_tiny_settings("speech") | {"trainer.max_epochs": 1}
    scores = rnnhub.train(recipe, tmp_path / "out", settings).about.scores
    assert {(s.dataset, s.split, s.rows) for s in scores} == {
        ("tones-0.parquet", "validation", 3),
        ("second.parquet", "test", 6),
    }
    assert str(tmp_path) not in (tmp_path / "out" / "README.md").read_text("utf-8")
    rnnhub.train(recipe, tmp_path / "out", settings)
    write_speech(second, voices[:-2])
    with pytest.raises(rnnhub.RnnhubError, match="data has changed"):
        rnnhub.train(recipe, tmp_path / "out", settings)


@pytest.mark.parametrize(
    ("entry", "message"),
    [({}, "needs a source"), ({"source": "x", "batch_size": 2}, "whole run"), ({"source": "x", "wait": 2}, "weight")],
)
def test_data_module_rejects_invalid_mix(entry, message):
    with pytest.raises(rnnhub.RnnhubError, match=message):
        make_data_module("speech", "x", mix=[entry])


@pytest.mark.parametrize(("speakers", "held_out_count"), [(20, 2), (2, None)])
def test_validation_holds_out_speakers_when_enough_exist(tmp_path, speakers, held_out_count):
    rows = [{"text": "ab", "speaker": f"s{row % speakers}"} for row in range(40)]
    data = make_data_module("speech", write_speech(tmp_path / "voices.parquet", rows))
    train, validation = ([each.speaker for each in data.iter_records(split)] for split in ("train", "validation"))
    assert (len(train), len(validation)) == (36, 4)
    assert len(set(validation) - set(train)) == (held_out_count or 0)


def test_feature_cache_is_independent_of_augmentation(tmp_path, monkeypatch):
    module, data = build_module_and_data(source := write_speech_data(tmp_path, 8), augment=False, silence_share=0)
    plain = collect_epoch(module, data)
    monkeypatch.setattr(
        type(data), "read_records", lambda *_: pytest.fail("read_records was called although the features are cached")
    )
    assert len(collect_epoch(*build_module_and_data(source, snr_db=[0, 5], weight=2, silence_share=0))) == 2 * len(
        plain
    )
    assert all(len(frames) == round(100 * LETTER_SECONDS * len(text)) for text, frames in plain)


def test_finetuning_adds_characters_and_keeps_weights(tmp_path):
    source = write_speech(tmp_path / "new.parquet", make_utterances(100, 1, ["ab", "ca", "éa", "bé"]))
    assert rnnhub.evaluate(get_tiny_model_directory("speech"), source)["wer"] > 0.3
    base, module = (
        rnnhub.from_pretrained(get_tiny_model_directory("speech")),
        rnnhub.SpeechModule.from_pretrained(get_tiny_model_directory("speech")),
    )
    assert module.optim.lr == 3e-4
    module.build_model(make_data_module("speech", source))
    assert module.model.tokenizer.tokens == [*base.tokenizer.tokens, "é"]
    assert torch.equal(module.model.head.weight[:-1], base.head.weight)
    assert torch.equal(module.model.guess.weight[:, :-1], base.guess.weight)
    settings = {"optim.lr": 0.02, "trainer.max_epochs": 5, "data.augment": False}
    rnnhub.finetune(get_tiny_model_directory("speech"), source, tmp_path / "out", settings)
    assert rnnhub.pipeline(tmp_path / "out")(make_raw_input(synthesize_speech("éa ab bé"))) == {"text": "éa ab bé"}
