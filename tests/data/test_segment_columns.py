import json

import numpy as np
import pytest

import rnnhub
from rnnhub import RnnhubError
from rnnhub.audio.reading import read_audio
from rnnhub.data.readers.speech.layouts import open_speech_splits
from rnnhub.data.readers.speech.utterances import SpeechSettings
from tests.audio.sounds import encode_audio, make_syllables, make_tone
from tests.helpers import run_cli

SAMPLES = make_syllables(3)


@pytest.fixture
def read_segments(tmp_path):
    (tmp_path / "long.wav").write_bytes(encode_audio(SAMPLES, subtype="FLOAT"))

    def read_segments(content, file_name="manifest.csv", **settings):
        (path := tmp_path / file_name).write_text(content, "utf-8")
        split_source = open_speech_splits(path, SpeechSettings.parse(settings, "data"))["train"]
        return [read_audio(utterance.audio) for utterance in split_source.iter_utterances()]

    return read_segments


@pytest.mark.parametrize(
    ("header", "cells", "settings"),
    [
        ("start,end", "1,2.5", {}),
        ("Start Time,End Time", "1,2.5", {}),
        ("begin_time,end_time", "1s,2500 ms", {}),
        ("segmentStart,segmentEnd", '"1,0","2,5"', {}),
        ("onset,offset", "1,2.5", {}),
        ("onset_s,offset_s", "1,2.5", {}),
        ("Onset Time,Offset Time", "1,2.5", {}),
        ("offset,end", "1,2.5", {}),
        ("start,duration", "1,1.5", {}),
        ("start,stop", '00:01,"00:00:02,500"', {}),
        ("Start (ms),End (ms)", "1000,2500", {}),
        ("start_ms,duration_s", "1000,1.5", {}),
        ("start_sample,end_sample", "16000,40000", {}),
        ("duration,start,stop", "1.5,16000,40000", {"time_unit": "samples"}),
        ("offset,duration", "1000,1500", {"time_unit": "milliseconds"}),
        ("offset,duration,start,end", "1,1.5,70,71.5", {}),
        ("von,bis", "1,2.5", {"start_column": "von", "end_column": "bis"}),
    ],
)
def test_manifest_selects_segment(read_segments, header, cells, settings):
    (segment,) = read_segments(f"file_name,text,{header}\nlong.wav,x,{cells}\n", **settings)
    np.testing.assert_array_equal(segment, SAMPLES[16_000:40_000])


def test_manifest_accepts_open_and_nested_segments(read_segments):
    rows = [{}, {"start": 1, "end": -1}, {"start": None, "end": 1}, {"start": 2, "end": 3.2}]
    rows.append({"audio": {"path": "long.wav", "start": 1, "end": 1.5}})
    content = "\n".join(json.dumps({"audio": "long.wav", "text": "x"} | row) for row in rows)
    assert list(map(len, read_segments(content, "manifest.jsonl"))) == [48_000, 32_000, 16_000, 16_000, 8000]


@pytest.mark.parametrize(("cells", "settings"), [("61.2,64.21", {}), ("0.5,3.5", {}), ("a,b", {"start_column": False})])
def test_manifest_reads_precut_clip_whole(read_segments, cells, settings):
    (clip,) = read_segments(f"file_name,text,begin_time,end_time\nlong.wav,x,{cells}\n", **settings)
    np.testing.assert_array_equal(clip, SAMPLES)


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("start,end", "0,1000", "lasts 3 s.*end=1000.*data.time_unit"),
        ("start,end", "2,1", "no segment with start=2.0 and end=1.0"),
        ("start,end", "3,3.5", "no segment"),
        ("start,end", "2024-01-01 10:00,", "line 2 has the start '2024-01-01 10:00'.*data.start_column=false"),
        ("start_s,start_ms", "1,1000", "line 2 has the columns 'start_s' and 'start_ms'.*data.start_column"),
        ("start_sample,end_s", "1,2", "line 2 mixes samples"),
    ],
)
def test_manifest_refuses_invalid_segment(read_segments, header, cells, message):
    with pytest.raises(RnnhubError, match=message):
        read_segments(f"file_name,text,{header}\nlong.wav,x,{cells}\n")


def test_manifest_ignores_lists_of_word_times(read_segments):
    row = {"audio": "long.wav", "text": "a b", "starts": [0.5, 1.5], "ends": [1.0, 2.0]}
    assert list(map(len, read_segments(json.dumps(row), "manifest.jsonl"))) == [48_000]
    assert list(map(len, read_segments('audio,text,offsets\nlong.wav,a b,"[0.5, 1.5]"\n'))) == [48_000]


@pytest.mark.parametrize(
    ("channel", "settings", "expected_weights"),
    [
        *((channel, {}, [1, 0]) for channel in ("A", "left", "0")),
        *((channel, {}, [0, 1]) for channel in ("b", "R")),
        ("1", {"first_channel": 0}, [0, 1]),
        ("1", {"first_channel": 1}, [1, 0]),
        ("phone", {}, [0.5, 0.5]),
        ("2", {"channel_column": False}, [0.5, 0.5]),
    ],
)
def test_manifest_selects_channel(read_segments, tmp_path, channel, settings, expected_weights):
    stereo = np.stack([make_tone(), make_tone(hertz=700)], axis=1)
    (tmp_path / "call.wav").write_bytes(encode_audio(stereo, subtype="FLOAT"))
    call, mono = read_segments(f"audio,text,channel\ncall.wav,x,{channel}\nlong.wav,x,{channel}\n", **settings)
    # The phase estimate needs a few samples to settle.
    np.testing.assert_allclose(call[16:], (stereo @ expected_weights)[16:], atol=1e-6)
    np.testing.assert_array_equal(mono, SAMPLES)


@pytest.mark.parametrize(("channel", "settings"), [(1, {}), (2, {"first_channel": 0}), (0, {"first_channel": 1})])
def test_manifest_refuses_ambiguous_or_missing_channel(read_segments, tmp_path, channel, settings):
    (tmp_path / "call.wav").write_bytes(encode_audio(np.zeros((100, 2))))
    with pytest.raises(RnnhubError, match="2 channels.*data.first_channel"):
        read_segments(f"audio,text,channel\ncall.wav,x,{channel}\n", **settings)


def test_read_audio_selects_channel_of_array():
    stereo = np.stack([make_tone(), make_tone(hertz=700)])
    np.testing.assert_array_equal(read_audio({"raw": stereo, "sampling_rate": 16_000, "channel": 1}), stereo[1])


def test_manifest_split_column_assigns_rows(tmp_path):
    def read_transcripts(source, **settings):
        split_sources = open_speech_splits(source, SpeechSettings(**settings))
        return {
            split: "".join(row.transcript for row in split_source.iter_utterances())
            for split, split_source in split_sources.items()
        }

    (tmp_path / "a.wav").write_bytes(encode_audio(make_tone()))
    content = "audio,text,split\na.wav,a,train\na.wav,b,Test\na.wav,c,dev\na.wav,d,train\n"
    (path := tmp_path / "metadata.csv").write_text(content)
    assert read_transcripts(path) == read_transcripts(tmp_path) == {"train": "ad", "validation": "c", "test": "b"}
    assert read_transcripts({"test": path}) == {"test": "b"}
    path.write_text(content + "a.wav,e,other\n")
    with pytest.raises(RnnhubError, match="line 6 has the split 'other'.*data.split_column"):
        read_transcripts(path)
    assert read_transcripts(path, split_column=False) == {"train": "abcde"}
    path.write_text("audio,text,split\na.wav,a,test\n")
    assert read_transcripts(path) == {"train": "a"}


def test_shared_metadata_keeps_segments(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        (tmp_path / split / "a.wav").write_bytes(encode_audio(SAMPLES))
    (tmp_path / "metadata.csv").write_text("file_name,text,von,bis\ntrain/a.wav,x,0,1\ntest/a.wav,y,1,3\n")
    split_sources = open_speech_splits(tmp_path, SpeechSettings(start_column="von", end_column="bis"))
    lengths = {
        split: [len(read_audio(row.audio)) for row in split_source.iter_utterances()]
        for split, split_source in split_sources.items()
    }
    assert lengths == {"train": [16_000], "test": [32_000]}


@pytest.mark.slow
def test_evaluate_and_predict_treat_start_end_as_offset_duration(tmp_path):
    (tmp_path / "long.wav").write_bytes(encode_audio(SAMPLES))
    offsets, segments = tmp_path / "offsets.csv", tmp_path / "segments.csv"
    offsets.write_text("file_name,offset,duration,text\nlong.wav,0,1,one\nlong.wav,1,1,two\nlong.wav,2,1,three\n")
    segments.write_text("file_name,start,end,text\nlong.wav,0,1,one\nlong.wav,1,2,two\nlong.wav,2,3,three\n")
    expected = rnnhub.evaluate("asr-commands-en", offsets)
    assert rnnhub.evaluate("asr-commands-en", segments) == expected
    assert rnnhub.evaluate("asr-commands-en", segments, {"data.start_column": False})["loss"] != expected["loss"]
    segments.write_text("file_name,start,end\nlong.wav,0,1000\n")
    assert "data.time_unit" in run_cli("predict", "asr-commands-en", "--input", segments).err
    assert run_cli("predict", "asr-commands-en", "--input", segments, "data.time_unit=milliseconds").status == 0
