import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import rnnhub
from rnnhub import RnnhubError
from rnnhub.data.formats.tables import TableSettings
from rnnhub.data.readers.classification import LabeledTextSettings, read_labeled_texts
from rnnhub.data.readers.signals import SignalSettings
from rnnhub.data.readers.speech.layouts import open_speech_splits
from rnnhub.data.readers.speech.utterances import SpeechSettings
from rnnhub.data.readers.tagging import TaggedTextSettings, read_tagged_texts
from rnnhub.data.sources import open_splits
from rnnhub.data.timeseries.sources import open_signal_splits, read_signals
from tests.helpers import TASK_DATA, fit_tiny_module, get_tiny_model_directory, make_reviews, make_sentences

FRAME_READERS = {
    ".csv": pd.read_csv,
    ".parquet": pd.read_parquet,
    ".jsonl": lambda path: pd.read_json(path, lines=True),
}


def make_frame(task, directory):
    """Return the task's data with a shuffled index and with categorical, array and datetime columns."""
    path = TASK_DATA[task](directory, 32, 0)
    if task == "tagging":
        frame = pd.DataFrame(make_sentences(32), columns=["tokens", "tags"]).map(np.array)
    elif task == "forecasting":
        return pd.read_csv(path, index_col="date", parse_dates=True)
    elif path.suffix == ".txt":
        frame = pd.DataFrame({"text": path.read_text("utf-8").splitlines()})
    else:
        frame = FRAME_READERS[path.suffix](path)
    frame = frame.astype({"label": "category"} if "label" in frame else {})
    return frame.set_axis(np.random.default_rng(0).permutation(len(frame)) * 2)


def read_cells(frame):
    return [row.cells for row in open_splits(frame)["train"].iter_rows(TableSettings())]


def compute_fingerprint(frame):
    return open_splits(frame)["train"].compute_fingerprint()


@pytest.mark.parametrize("task", TASK_DATA)
def test_data_frame_trains_same_weights_as_file(tmp_path, task):
    frame, weights = make_frame(task, tmp_path), []
    frame.reset_index(drop=task != "forecasting").to_parquet(path := tmp_path / "frame.parquet")
    for source in (frame, path):
        torch.manual_seed(0)
        weights.append(fit_tiny_module(task, source, epochs=1).model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_finetune_and_evaluate_accept_frames_by_split(tmp_path):
    frames = {
        split: pd.DataFrame(make_reviews(24, seed), columns=["text", "label"])
        for seed, split in enumerate(["train", "dev"])
    }
    paths = {split: tmp_path / f"{split}.csv" for split in frames}
    for split, frame in frames.items():
        frame.to_csv(paths[split], index=False)
    for name, source in {"frames": frames, "files": paths}.items():
        rnnhub.finetune(get_tiny_model_directory("classification"), source, tmp_path / name, {"trainer.max_epochs": 1})
    torch.testing.assert_close(*(rnnhub.from_pretrained(tmp_path / name).state_dict() for name in ("frames", "files")))
    assert rnnhub.evaluate(tmp_path / "frames", frames["dev"]) == rnnhub.evaluate(tmp_path / "files", paths["dev"])


@pytest.mark.parametrize("dtype", [object, "str", "string", "category", "string[pyarrow]"])
def test_data_frame_missing_values_match_csv(tmp_path, dtype):
    frame = pd.DataFrame({"text": pd.Series(["NA", None, None, "c"], dtype=dtype), "label": [1, 2, np.nan, 1]})
    frame.to_csv(path := tmp_path / "a.csv", index=False)
    for source in (frame, frame.astype({"label": "Int64"}), path):
        records = read_labeled_texts(open_splits(source)["train"], LabeledTextSettings())
        assert [record[1:] for record in records] == [("NA", "1"), ("", "2"), ("c", "1")]


@pytest.mark.parametrize("dtype", ["str", "string", "category"])
def test_data_frame_missing_label_is_reported(dtype):
    frame = pd.DataFrame({"id": [1, 2], "x": 0.5, "text": "a", "label": pd.array(["y", None], dtype)}, index=[7, 3])
    with pytest.raises(RnnhubError, match="data frame row 2 has no label"):
        list(read_labeled_texts(open_splits(frame)["train"], LabeledTextSettings()))
    with pytest.raises(RnnhubError, match="data frame row 2 has no label"):
        list(read_signals(open_signal_splits(frame)["train"], SignalSettings()))


def test_data_frame_containers_become_lists():
    cells = [np.array(["a", "b"]), ("a", "b"), {"b", "a"}, [np.array([0.5, np.nan])], {"to": np.array(["Oslo"])}]
    expected = [["a", "b"], ["a", "b"], ["a", "b"], [[0.5, None]], {"to": ["Oslo"]}]
    assert [row["label"] for row in read_cells(pd.DataFrame({"label": cells}))] == expected


def test_data_frame_audio_keeps_sample_dtype():
    (row,) = read_cells(pd.DataFrame({"audio": [{"array": np.ones(3, np.int16), "sampling_rate": np.int64(8000)}]}))
    assert (row["audio"]["array"].dtype, type(row["audio"]["sampling_rate"])) == (np.int16, int)


def test_data_frame_split_column_assigns_speech_splits():
    frame = pd.DataFrame({"audio": b"", "text": ["a", "b"], "split": pd.Categorical(["train", "dev"])})
    splits = open_speech_splits(frame, SpeechSettings())
    transcripts = {split: [row.transcript for row in source.iter_utterances()] for split, source in splits.items()}
    assert transcripts == {"train": ["a"], "validation": ["b"]}


def test_data_frame_index_is_column_only_if_named():
    frame = pd.DataFrame({"text": ["a"], "label": ["x"]})
    for variant in (
        frame.set_axis(pd.date_range("2024", periods=1)),
        frame.set_index("label"),
        frame.set_index("text", drop=False),
    ):
        assert read_cells(variant) == [{"text": "a", "label": "x"}]
    assert read_cells(frame["text"]) == [{"text": "a"}]


def test_signals_ignore_unnamed_string_index():
    frame = pd.DataFrame({"id": 1, "x": [3, 1], "label": "a"}, index=["b", "a"])
    assert next(read_signals(open_signal_splits(frame)["train"], SignalSettings())).values.tolist() == [[3], [1]]


def test_data_frame_empty_row_ends_sentence():
    frame = pd.DataFrame({"word": ["a", "b", None, "c"], "tag": ["O", "B-X", None, "O"]})
    records = read_tagged_texts(open_splits(frame)["train"], TaggedTextSettings())
    assert [record.words for record in records] == [["a", "b"], ["c"]]


def test_data_frame_fingerprint_depends_only_on_content():
    def make_audio_frame(middle=0.0, text="a"):
        return pd.DataFrame({"audio": [{"array": np.r_[np.zeros(999), middle, np.zeros(999)]}], "text": [text]})

    frame = make_audio_frame()
    equal_frames = [make_audio_frame(), frame.set_axis([5]), frame.astype({"text": "category"})]
    assert set(map(compute_fingerprint, equal_frames)) == {compute_fingerprint(frame)}
    changed_frames = [make_audio_frame(middle=1), make_audio_frame(text="b"), frame.rename(columns={"text": "note"})]
    assert len(set(map(compute_fingerprint, [frame, *changed_frames]))) == 4


@pytest.mark.slow
def test_text_prediction_does_not_import_pandas(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\ngood\n")
    code = (
        "import sys, rnnhub, pathlib; from rnnhub.data.formats.tables import TableSettings, read_table;"
        "rows = read_table(pathlib.Path(sys.argv[1]), TableSettings());"
        "rnnhub.pipeline('sentiment-en')([row.cells['text'] for row in rows]);"
        "print('pandas' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, path], text=True).strip() == "False"
