import numpy as np
import pytest

import rnnhub
from rnnhub import RnnhubError
from tests.audio.sounds import encode_audio, make_tone
from tests.synthetic.numeric import make_long_table, make_ramps

TRANSCRIPTS = "file_name,text\n" + "".join(f"{index}.wav,{'ab'[index % 2]}\n" for index in range(4))


def write_speech(directory, test_metadata):
    for split, metadata in {"train": TRANSCRIPTS, "test": test_metadata}.items():
        (directory / split).mkdir(parents=True)
        for index in range(4):
            (directory / split / f"{index}.wav").write_bytes(encode_audio(make_tone(hertz=300 + 100 * index)))
        if metadata:
            (directory / split / "metadata.csv").write_text(metadata)
    return directory


@pytest.mark.parametrize("test_metadata", [None, "file_name\n0.wav\n", "file_name,text\n0.wav,\n1.wav,\n"])
def test_speech_training_skips_untranscribed_test_split(tmp_path, test_metadata):
    data = {"source": str(write_speech(tmp_path / "data", test_metadata)), "validation_fraction": 0.25}
    recipe = {"task": "speech", "data": data, "model": {"hidden_size": 8}, "trainer": {"max_epochs": 1}}
    scores = rnnhub.train(recipe, tmp_path / "model").scores
    assert {name.split()[-2] for name in scores} == {"validation"}


def test_speech_data_keeps_partly_transcribed_test_split(tmp_path):
    data = rnnhub.SpeechDataModule(write_speech(tmp_path, "file_name,text\n0.wav,\n1.wav,a\n"))
    assert "test" in data.splits


def test_speech_data_refuses_untranscribed_only_split(tmp_path):
    with pytest.raises(RnnhubError, match="has no transcripts"):
        rnnhub.SpeechDataModule({"test": write_speech(tmp_path, None) / "test"}).count_rows("test")


def test_signals_data_skips_unlabelled_test_split(tmp_path):
    sequences, labels = make_ramps(9)
    table = make_long_table(sequences, labels)
    np.savez(tmp_path / "test.npz", x=np.zeros((2, 3, 2)))
    unlabelled = [table.drop(columns="label"), table.assign(label=None), table.assign(label=-1), tmp_path / "test.npz"]
    for test in (*unlabelled, (sequences, None), (sequences, [np.nan] * 9)):
        for settings in ({}, {"label_column": "label"}):
            assert rnnhub.SignalsDataModule(table, test=test, **settings).splits == ["train", "validation"]
    for test in (table, table.assign(label=table.label.where(table.id != "s0"))):
        assert "test" in rnnhub.SignalsDataModule(table, test=test).splits
    assert "test" in rnnhub.SignalsDataModule(table.replace({"flat": "-1"}), test=table.assign(label=-1)).splits


def test_signals_training_skips_unlabelled_test_file(tmp_path, caplog):
    (directory := tmp_path / "sensor").mkdir()
    (table := make_long_table(*make_ramps(30))).to_csv(directory / "train.csv")
    table.drop(columns="label").to_csv(directory / "test.csv")
    recipe = {"task": "signals", "data": {"source": str(directory)}, "trainer": {"max_epochs": 1}}
    assert {name.split()[-2] for name in rnnhub.train(recipe, tmp_path / "model").scores} == {"validation"}
    assert "Skipping the test split" in caplog.text
