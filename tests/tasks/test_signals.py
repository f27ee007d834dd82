import copy
import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import mean_absolute_error, mean_squared_error

import rnnhub
from rnnhub import RnnhubError
from rnnhub.data.adding import adding_problem
from rnnhub.data.columns import warn_once
from rnnhub.data.readers.signals import SignalSettings
from rnnhub.data.timeseries.sources import open_signal_splits, read_signals
from rnnhub.hub import resolve
from tests.helpers import fit_tiny_module, get_tiny_model_directory, make_data_module, make_tiny_module, run_cli
from tests.synthetic.numeric import make_long_table, make_ramps, write_signals_data


def read_train_signals(source, **settings):
    return list(read_signals(open_signal_splits(source)["train"], SignalSettings(**settings)))


@pytest.fixture(scope="module")
def classify():
    return rnnhub.pipeline(get_tiny_model_directory("signals"))


def test_model_without_tokenizer_overwrites_and_downloads_no_tokenizer_file(tmp_path, monkeypatch, classify):
    shutil.copytree(get_tiny_model_directory("tagging"), directory := tmp_path / "model")
    classify.model.save_pretrained(directory)
    assert {path.name for path in directory.iterdir()} == {"README.md", "config.json", "model.safetensors"}

    requested_files = []
    monkeypatch.setattr(resolve, "download_file", lambda name, file: requested_files.append(file) or directory / file)
    assert rnnhub.from_pretrained("someone/model").config == classify.model.config
    assert requested_files == ["config.json", "model.safetensors"]


def test_read_signals_is_equal_across_source_formats(tmp_path):
    sequences, labels = make_ramps(9)
    padded = np.stack([np.pad(steps, ((0, 8 - len(steps)), (0, 0))) for steps in sequences])
    np.savez(tmp_path / "a.npz", X=padded, y=labels, lengths=list(map(len, sequences)))
    (table := make_long_table(sequences, labels).sample(frac=1, random_state=0)).to_csv(tmp_path / "a.csv")
    sparse = table.assign(label=table.label.where(table.time == 1))
    lists = [steps.tolist() for steps in sequences]
    for source in (
        (sequences, labels),
        (lists, pd.Series(labels)),
        tmp_path / "a.npz",
        tmp_path / "a.csv",
        table,
        sparse,
    ):
        signals = sorted(read_train_signals(source), key=lambda signal: signal.name)
        assert [signal.target for signal in signals] == labels
        np.testing.assert_equal([signal.values for signal in signals], sequences)


def test_read_signals_treats_floats_as_targets_unless_named_labels(tmp_path):
    x = np.zeros((2, 3))
    np.savez(tmp_path / "labels.npz", x=x, labels=[0.0, 1.0])
    np.savez(tmp_path / "targets.npz", x=x, targets=[0, 1])
    assert [read_train_signals(source)[1].target for source in ((x, [0, 1]), tmp_path / "labels.npz")] == ["1", "1"]
    assert [read_train_signals(source)[1].target for source in ((x, [0, 1.0]), tmp_path / "targets.npz")] == [
        {"target": 1}
    ] * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,v,label\na,1,x\na,2,y", "line 3 has 'y' in 'label', but t.csv line 2"),
        ("id,v,target\na,1,1\na,2,2", "line 3 has 2.0 in 'target'"),
        ("id,v,label\na,1,\nb,1,x", "line 2 has no label"),
        ("id,v,target\na,1,\nb,1,2", "line 2 has no target"),
        ("id,v,label\n,1,x", "line 2 has no id"),
        ("id,time,v,label\na,1,1,x\na,1,2,x", "line 3 has the id and the time of t.csv line 2"),
        ("who,v,label\na,1,x", "data.id_column"),
        ("id,v,w\na,1,2", "data.label_column to classify, or data.target_column"),
        ("id,v,label,target\na,1,x,2", "has 'label' and 'target'"),
        ("id,v,label\na,1,x\nb,2,x", "only the label 'x'"),
    ],
)
def test_invalid_table_raises_descriptive_error(tmp_path, text, message):
    (path := tmp_path / "t.csv").write_text(text)
    with pytest.raises(RnnhubError, match=message):
        make_tiny_module("signals").build_model(make_data_module("signals", path, validation_fraction=0))


def test_invalid_arrays_raise_descriptive_error(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([[1], [1, 2]], object), y=[0, 1])
    np.savez(tmp_path / "long.npz", x=np.zeros((2, 3)), y=[0, 1], lengths=[3, 4])
    np.savez(tmp_path / "unnamed.npz", np.zeros((2, 3)))
    for source, message in [
        (tmp_path / "pickled.npz", "plain arrays"),
        (tmp_path / "long.npz", "2 integers from 0 to 3"),
        (tmp_path / "unnamed.npz", "It needs x"),
        ((np.zeros((2, 3)), [1]), "2 sequences, but 1 labels or targets"),
        ((np.zeros((2, 3)), np.eye(2, dtype=int)), "Give one label"),
        (([np.zeros((2, 3)), np.zeros((2, 2))], [0, 1]), "sequence 1 has other columns"),
        (np.zeros((2, 3)), "as a tuple"),
        ("adding-1", "from 2 to"),
    ]:
        with pytest.raises(RnnhubError, match=message):
            make_tiny_module("signals").build_model(make_data_module("signals", source, validation_fraction=0))


def test_feature_statistics_use_only_training_rows():
    sequences, labels = make_ramps(40)
    data = make_data_module("signals", (sequences, labels), test=([steps + 99 for steps in sequences], labels))
    (module := make_tiny_module("signals")).build_model(data)
    train_values = np.concatenate([record.values for record in data.iter_records("train")])
    assert len(train_values) < sum(map(len, sequences))
    assert [(c.mean, c.deviation) for c in module.config.columns] == list(
        zip(train_values.mean(0), train_values.std(0), strict=True)
    )


def test_pipeline_is_equal_across_input_formats(tmp_path, classify):
    steps = make_ramps(3, 5)[0][2]
    frame = pd.DataFrame(steps, columns=["Level", "noise"]).assign(extra=1)[["noise", "extra", "Level"]]
    frame.to_csv(tmp_path / "one.csv", index=False)
    (expected,) = classify(steps)
    assert expected == {"label": "rising", "score": pytest.approx(1, abs=0.1)}
    forms = [steps.tolist(), torch.tensor(steps), frame, tmp_path / "one.csv"]
    assert [classify(form) for form in forms] == [[expected]] * 4
    assert classify(forms) == classify(np.stack([steps] * 4)) == [pytest.approx(expected)] * 4
    assert sum(label["score"] for label in classify(steps, top_k=None)) == pytest.approx(1)
    for invalid_input, message in [
        (steps[:, 0], "has 1 column, but the model reads 2"),
        ([steps, 3], "Input 1 is not"),
        (3, "must be"),
    ]:
        with pytest.raises(RnnhubError, match=message):
            classify(invalid_input)


def test_single_column_model_accepts_flat_lists():
    sequences, labels = make_ramps(30)
    pipeline = rnnhub.pipeline(
        fit_tiny_module("signals", ([steps[:, 0] for steps in sequences], labels), epochs=1).model
    )
    assert pipeline([20, 21, 22]) == pipeline([[20], [21], [22]]) == pipeline(np.array([20, 21, 22]))
    assert len(pipeline([[20, 21, 22], [20, 19]])) == 2


def test_regression_is_scored_in_target_units(tmp_path):
    def make_data(rows, seed):
        sequences = make_ramps(rows, seed)[0]
        return sequences, np.array([[1000 * steps[-1, 0], -steps[-1, 0]] for steps in sequences])

    (sequences, targets), test = make_data(200, 0), make_data(30, 1)
    targets[::5, 1] = np.nan
    fit_tiny_module("signals", (sequences, targets), epochs=8).save_pretrained(tmp_path)
    predicted, report = pd.DataFrame(rnnhub.pipeline(tmp_path)(test[0])), rnnhub.evaluate(tmp_path, test)
    assert report["mse"] == pytest.approx(mean_squared_error(test[1], predicted), rel=1e-4)
    assert report["columns"]["target_1"]["mae"] == pytest.approx(
        mean_absolute_error(test[1][:, 1], predicted.target_1), rel=1e-4
    )
    assert report["mse"] < 0.05 * report["naive_mse"]
    with pytest.raises(RnnhubError, match="has a label, but the model predicts numbers"):
        rnnhub.evaluate(tmp_path, make_ramps(3))


def test_classifier_learns_from_missing_values():
    sequences, labels = make_ramps(120)[0], ["whole", "broken"] * 60
    for steps in sequences[1::2]:
        steps[:, 1] = 0
        steps[0, 1] = np.nan
    for steps in sequences[::2]:
        steps[:, 1] = 0
    pipeline = rnnhub.pipeline(fit_tiny_module("signals", (sequences, labels)).model)
    assert [result["label"] for result in pipeline(sequences)] == labels
    missing_column = np.array([[20, np.nan]] * 3)
    assert pipeline([missing_column, sequences[0].repeat(9, 0)])[0] == pytest.approx(
        pipeline(missing_column)[0], abs=1e-5
    )


def test_hierarchical_model_encodes_segments_independently():
    sequences, labels = make_ramps(120)
    pipeline = rnnhub.pipeline(fit_tiny_module("signals", (sequences, labels), segments=3).model)
    assert [result["label"] for result in pipeline(sequences)] == labels
    assert pipeline(sequences[:9]) == [pytest.approx(pipeline(steps)[0], abs=1e-5) for steps in sequences[:9]]
    segment_lengths = []
    pipeline.model.rnn.register_forward_hook(
        lambda _, __, options, ___: segment_lengths.extend(options["lengths"]), with_kwargs=True
    )
    pipeline(np.full((8, 2), 20))
    assert segment_lengths == [3, 3, 2]


def test_finetuning_keeps_known_columns_and_labels(classify):
    table = make_long_table(*make_ramps(30, 1)).replace({"flat": "even"})
    table = table.assign(level=table.level + 1, heat=table.noise)[["id", "heat", "level", "label"]]
    (module := rnnhub.SignalsModule.from_pretrained(get_tiny_model_directory("signals"))).build_model(
        make_data_module("signals", table)
    )
    old, new = classify.model, module.model
    assert (new.column_names, new.output_names, new.config.columns[1]) == (
        ["heat", "level"],
        ["even", "falling", "rising"],
        old.config.columns[0],
    )
    assert torch.equal(new.rnn.weight_ih_l0[:, 1], old.rnn.weight_ih_l0[:, 0])
    assert torch.equal(new.head.weight[1:], old.head.weight[[0, 2]])


def test_finetuning_recomputes_statistics_for_changed_units(tmp_path, caplog):
    sequences = make_ramps(120)[0]
    targets = np.array([steps[-1, 0] for steps in sequences])
    fit_tiny_module("signals", (sequences, targets), epochs=8).save_pretrained(tmp_path / "base")
    converted = [steps * [1000, 1] for steps in sequences], targets * 1e4
    scores = rnnhub.finetune(tmp_path / "base", converted, tmp_path / "tuned", {"trainer.max_epochs": 2}).scores
    assert scores["arrays validation mse"] < 0.2 * scores["arrays validation naive_mse"]
    assert [f"{name!r} is on another scale" in caplog.text for name in ("0", "1", "target")] == [True, False, True]


def test_finetuning_on_table_keeps_weights_trained_on_arrays():
    (module := make_tiny_module("signals")).build_model(make_data_module("signals", make_ramps(30)))
    old = copy.deepcopy(module.model)
    module.build_model(make_data_module("signals", make_long_table(*make_ramps(30, 1))))
    assert module.model.column_names == ["level", "noise"]
    assert module.config.columns[0].mean == old.config.columns[0].mean
    assert torch.equal(module.model.rnn.weight_ih_l0, old.rnn.weight_ih_l0)


def test_read_signals_handles_named_and_missing_targets():
    x = np.zeros((2, 3))
    assert read_train_signals((x, pd.DataFrame({"age": [1.0, 2], "load": [3.0, 4]})))[1].target == {"age": 2, "load": 4}
    assert read_train_signals((x, pd.Series([0.5, 1], dtype=object)))[1].target == {"target": 1}
    np.testing.assert_equal(
        read_train_signals((x, [[1.5, 2], [None, 3]]))[1].target, {"target_0": np.nan, "target_1": 3}
    )
    with pytest.raises(RnnhubError, match="sequence 1 has no label"):
        read_train_signals((x, ["a", np.nan]))


def test_time_column_false_keeps_row_order():
    table = pd.DataFrame({"id": 1, "time": ["10:01", "10:01", "10:00"], "v": [3, 1, 2], "label": "a"})
    with pytest.raises(RnnhubError, match="data.time_column=false"):
        read_train_signals(table)
    assert read_train_signals(table, time_column=False)[0].values.tolist() == [[3], [1], [2]]


def test_pipeline_does_not_silently_merge_multi_sequence_table(classify, caplog):
    sequences, labels = make_ramps(6)
    table = make_long_table(sequences, labels).rename(columns={"id": "trial"}).drop(columns="time")
    signals = classify.sequences(table, id_column="trial")
    assert ([each.name for each in signals], classify(signals)) == ([f"s{n}" for n in range(6)], classify(sequences))
    assert not caplog.text
    with pytest.raises(RnnhubError, match="'trial' may identify 6 sequences.*data.id_column=false"):
        classify(table)
    assert [len(each.values) for each in classify.sequences(table, id_column=False)] == [len(table)]
    classify.sequences(table.assign(id=range(len(table))))
    assert "each sequence has one step" in caplog.text


def test_pipeline_warns_on_out_of_distribution_values(classify, caplog):
    warn_once.cache_clear()
    classify([[-999, 0], [20, None]])
    assert caplog.messages == [
        "Some values of 'level' are far from those in the training data.",
        "Some values of 'noise' are missing, but none were in the training data.",
    ]


def test_cli_predicts_each_sequence_of_table(tmp_path):
    path, directory = write_signals_data(tmp_path, 6, 3), get_tiny_model_directory("signals")
    cli_frame = pd.read_csv(io.StringIO(run_cli("predict", directory, "--input", path).out))
    assert (cli_frame.id.tolist(), cli_frame.predicted_label.tolist()) == (
        [f"s{n}" for n in range(6)],
        make_ramps(6)[1],
    )
    piped = run_cli("predict", directory, "--json", stdin=path.read_bytes()).out.splitlines()
    assert [json.loads(line)["predicted_score"] for line in piped] == pytest.approx(cli_frame.predicted_score.tolist())


@pytest.mark.parametrize("length", [2, 7, 200])
def test_adding_problem_generates_valid_seeded_examples(length):
    sequences, targets = adding_problem(4000, length, 1)
    values, markers = sequences.transpose(2, 0, 1)
    assert (markers[:, : length // 2].sum(1) == 1).all()
    assert (markers[:, length // 2 :].sum(1) == 1).all()
    np.testing.assert_allclose(targets, values[markers == 1].reshape(-1, 2).sum(1))
    assert np.mean((targets - 1) ** 2) == pytest.approx(1 / 6, abs=0.01)
    assert [np.array_equal(adding_problem(4000, length, seed)[0], sequences) for seed in (1, 2)] == [True, False]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("cell", "rate"), [("lstm", 0.01), ("gru", 0.01), ("irnn", 0.001)])
def test_adding_recipe_converges_at_200_steps(tmp_path, cell, rate):
    scores = rnnhub.train("adding", tmp_path / "out", {"model.cell": cell, "optim.lr": rate}).scores
    assert scores["adding-200 test mse"] < 0.01
    assert scores["adding-200 test naive_mse"] == pytest.approx(1 / 6, abs=0.015)
