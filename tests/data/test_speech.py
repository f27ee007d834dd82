import json
import shutil

import datasets
import numpy as np
import pytest

from rnnhub import RnnhubError
from rnnhub.audio.reading import read_audio
from rnnhub.data.readers.speech.layouts import open_speech_splits
from rnnhub.data.readers.speech.utterances import SpeechSettings
from tests.audio.sounds import encode_audio, make_tone


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path_factory.mktemp("cache")))


def write_files(directory, files):
    """Write `files`; a numeric value is the duration of a tone in hundredths of a second."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(
            content.encode() if isinstance(content, str) else encode_audio(make_tone(content / 100))
        )
    return directory


def read_splits(source, **settings):
    return {
        split: [
            (len(read_audio(row.audio)) // 160, row.transcript, row.speaker) for row in split_source.iter_utterances()
        ]
        for split, split_source in open_speech_splits(source, SpeechSettings.parse(settings, "data")).items()
    }


def encode_jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


def test_open_speech_reads_directory_with_metadata(tmp_path):
    metadata = "file_name,transcription,duration\na.wav, Hello  there,0\nclips\\b.wav,,0\n"
    write_files(tmp_path, {"metadata.csv": metadata, "a.wav": 1, "clips/b.wav": 2})
    assert (
        read_splits(tmp_path)
        == read_splits(tmp_path / "metadata.csv")
        == {"train": [(1, "Hello there", ""), (2, "", "")]}
    )


@pytest.mark.parametrize("root", ["", "data/"])
@pytest.mark.parametrize("shared", [False, True])
def test_open_speech_reads_split_subdirectories(tmp_path, root, shared):
    write_files(tmp_path, {f"{root}train/a.wav": 1, f"{root}test/a.wav": 2})
    if shared:
        write_files(tmp_path, {"metadata.csv": f"file_name,said,who\n{root}train/a.wav,x,7\n{root}test/a.wav,y,8"})
    else:
        write_files(tmp_path / root, {"train/metadata.csv": "file_name,said,who\na.wav,x,7"})
        write_files(
            tmp_path / root, {"test/metadata.jsonl": encode_jsonl({"file_name": "a.wav", "said": "y", "who": 8})}
        )
    assert read_splits(tmp_path, text_column="said", speaker_column="who") == {
        "train": [(1, "x", "7")],
        "test": [(2, "y", "8")],
    }


@pytest.mark.parametrize("directory", ["", "train/"])
def test_open_speech_skips_unrelated_table(tmp_path, caplog, directory):
    table = "file_name,text\na.wav,x"
    write_files(tmp_path, {f"{directory}metadata.csv": table, f"{directory}a.wav": 1, "test_predictions.csv": table})
    assert read_splits(tmp_path) == {"train": [(1, "x", "")]}
    assert "Skipping test_predictions.csv" in caplog.text


def test_open_speech_ignores_training_log_beside_metadata(tmp_path):
    table = "file_name,text\na.wav,x"
    write_files(
        tmp_path, {"metadata.csv": table, "a.wav": 1, "test_output.csv": table, "train_log.csv": "epoch,loss\n1,2"}
    )
    assert read_splits(tmp_path) == {"train": [(1, "x", "")]}


def test_open_speech_reads_common_voice_and_lj_speech(tmp_path):
    table = 'client_id\tpath\tsentence\nx\ta.wav\t"Go," he said.\ny\tb.wav\t"No.\n'
    common_voice = write_files(tmp_path / "voices", {"train.tsv": table, "clips/a.wav": 1, "clips/b.wav": 2})
    assert read_splits(common_voice) == {"train": [(1, '"Go," he said.', "x"), (2, '"No.', "y")]}
    table = 'LJ-1|"In 1, or so|"In one, or so\nLJ-2|2|two\n'
    lj_speech = write_files(tmp_path / "book", {"metadata.csv": table, "wavs/LJ-1.wav": 1, "wavs/LJ-2.wav": 2})
    assert read_splits(lj_speech, delimiter="|", quoted=False, header=False, audio_column=0, text_column=2) == {
        "train": [(1, '"In one, or so', ""), (2, "two", "")]
    }


def test_open_speech_reads_manifests_with_segments(tmp_path):
    first = {"audio_filepath": "train/a.wav", "text": "x", "offset": 0.1, "duration": 0.05}
    second = {"audio_filepath": str(tmp_path / "train/a.wav"), "text": "y", "offset": 0.2}
    third = first | {"offset": None}
    write_files(
        tmp_path,
        {
            "train/a.wav": 30,
            "train_manifest.json": encode_jsonl(first, second),
            "dev_manifest.json": encode_jsonl(third),
        },
    )
    assert read_splits(tmp_path) == {"train": [(5, "x", ""), (10, "y", "")], "validation": [(5, "x", "")]}


def test_open_speech_reads_librispeech_layout(tmp_path, caplog):
    for n, name in enumerate(["train-clean-100", "train-other-500", "dev-clean", "dev-other", "test-other"], 1):
        files = {f"{n}-9.trans.txt": f"{n}-9-0000 IT'S SO\n\n", f"{n}-9-0000.flac": n}
        write_files(tmp_path / "LibriSpeech" / name / str(n) / "9", files)
    write_files(tmp_path / "LibriSpeech", {"SPEAKERS.TXT": "; about"})
    rows = [(n, "it's so", str(n)) for n in range(6)]
    assert read_splits(tmp_path) == {"train": rows[1:3], "validation": [rows[3]], "test": [rows[5]]}
    assert "Skipping dev-other" in caplog.text
    assert read_splits({"test": tmp_path / "LibriSpeech/dev-other"}) == {"test": [rows[4]]}
    (tmp_path / "LibriSpeech/dev-clean/3/9/3-9-0000.flac").unlink()
    with pytest.raises(RnnhubError, match=r"3-9.trans.txt line 1 names .*3-9-0000.flac"):
        read_splits(tmp_path)


def test_open_speech_reads_dataset_audio_without_decoder(tmp_path):
    write_files(tmp_path, {"a.wav": 1})
    audio = [
        {"bytes": None, "path": str(tmp_path / "a.wav")},
        {"bytes": encode_audio(make_tone(0.02, 8000), 8000), "path": "b"},
    ]
    data = datasets.Dataset.from_dict({"audio": audio, "sentence": ["x", "y"]}).cast_column("audio", datasets.Audio())
    data.to_parquet(tmp_path / "data.parquet")
    data.save_to_disk(tmp_path / "saved")
    arrays = [{"array": np.zeros(n), "sampling_rate": 16_000} for n in (160, 320)]
    decoded = datasets.Dataset.from_dict({"audio": arrays, "text": ["x", "y"]})
    for source in (data, data.to_iterable_dataset(), decoded, tmp_path / "data.parquet", tmp_path / "saved"):
        assert read_splits(source) == {"train": [(1, "x", ""), (2, "y", "")]}
        assert open_speech_splits(source, SpeechSettings())["train"].compute_fingerprint()


def test_speaker_filters_apply_per_split(tmp_path):
    table = "audio,text,speaker\na.wav,x,ann\na.wav,y,12"
    write_files(tmp_path, {"a.wav": 1, "train.csv": table, "test.csv": table})
    held_out = read_splits(tmp_path, skip_speakers={"train": [12]}, only_speakers={"test": ["12"]})
    assert held_out == {"train": [(1, "x", "ann")], "test": [(1, "y", "12")]}
    with pytest.raises(RnnhubError, match="Unknown speaker 'anne'. Did you mean 'ann'"):
        read_splits(tmp_path, skip_speakers={"train": ["anne"]})


def test_speaker_filters_normalize_names(tmp_path):
    write_files(
        tmp_path, {"a.wav": 1, "train.csv": "audio,text,speaker\na.wav,x,ann\na.wav,x,ANN\na.wav,x,7.0\na.wav,y,bo"}
    )
    assert read_splits(tmp_path, skip_speakers={"train": ["Ann", 7]}) == {"train": [(1, "y", "bo")]}


def test_speech_fingerprint_depends_on_audio_not_on_path(tmp_path):
    def compute_fingerprint(directory, **settings):
        return open_speech_splits(directory, SpeechSettings(**settings))["train"].compute_fingerprint()

    first = write_files(tmp_path / "first", {"metadata.csv": "file_name,text,speaker\na.wav,x,ann", "a.wav": 5})
    copy = shutil.copytree(first, tmp_path / "copy")
    assert (
        compute_fingerprint(first)
        == compute_fingerprint(copy)
        != compute_fingerprint(copy, only_speakers={"train": ["ann"]})
    )
    (copy / "a.wav").write_bytes(encode_audio(-make_tone(0.05)))
    assert compute_fingerprint(first) != compute_fingerprint(copy)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no transcripts"),
        ({"metadata.csv": "file_name,text\na.wav,x\nb.wav,y"}, "metadata.csv line 3 names 'b.wav', but there is no"),
        ({"metadata.csv": "file_name,text\n,x"}, "line 2 names no audio"),
        ({"metadata.csv": "clip,text\na.wav,x"}, "data.audio_column"),
        ({"metadata.csv": "audio,text,offset\na.wav,x,-1"}, "line 2 has the offset '-1'"),
        ({"metadata.csv": "", "metadata.jsonl": ""}, "has both"),
        ({"train.csv": "", "train.jsonl": ""}, "could be any of"),
        ({"test-a/metadata.csv": "", "test-b/metadata.csv": ""}, "could be test-a or test-b"),
    ],
)
def test_open_speech_rejects_invalid_data(tmp_path, files, message):
    with pytest.raises(RnnhubError, match=message):
        read_splits(write_files(tmp_path, files | {"a.wav": 1}))
