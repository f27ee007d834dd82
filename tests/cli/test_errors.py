"""A usage error gives a one-line message that names the cause, a non-zero exit status and no results."""

import shlex
from pathlib import Path

import pytest

from tests.helpers import get_tiny_model_directory, make_reviews, run_cli, write_classification_data, write_csv

FINETUNE = "finetune MODEL good.csv --out out"
FILES = {
    "ragged.csv": b"text,label\ngreat,positive\nawful,negative,extra\n",
    "latin.txt": b"fine\ncaf\xe9\n",
    "broken.jsonl": b'{"text": "great"}\n{"text": \n',
    "short.conll": b"Oslo B-LOC\nwon\n",
    "empty.csv": b"",
    "tabs.yaml": b"task: tagging\nmodel:\n\tcell: gru\n",
    "twice.yaml": b"task: tagging\nmodel:\n  cell: gru\nmodel:\n  hidden_size: 8\n",
    "code.yaml": b"task: !!python/name:os.getcwd ''\n",
    "list.yaml": b"- task\n",
    "sourceless.yaml": b"task: tagging\n",
}
CASES = {
    "prdict": "No such command 'prdict'",
    "predict": "Missing argument",
    "predict MODEL --jsn": "No such option: --jsn",
    "predict no-such-model text": "Unknown model 'no-such-model'",
    "predict tagging text": "is a task, not a model",
    "predict . text": "cannot read config.json",
    "predict MODEL --device gpu text": "Cannot use the device 'gpu'",
    "predict MODEL --input missing.txt": "No such file: missing.txt",
    "predict MODEL --input .": "is a directory",
    "predict MODEL --input latin.txt": "latin.txt line 2 is not valid utf-8",
    "predict MODEL --input ragged.csv": "ragged.csv line 3",
    "predict MODEL --input broken.jsonl": "broken.jsonl line 2",
    "predict MODEL --input good.csv text": "Give either texts, or a file",
    "predict MODEL --input good.csv data.text_colum=a": "Did you mean 'data.text_column'",
    "predict MODEL --input good.csv data.text_column=body": "has no column 'body'",
    "predict MODEL data.text_column=body": "standard input has one text per line",
    "predict MODEL good.csv": "put --input before it",
    "predict MODEL text num_beams=2": "A setting is written decoding.KEY=VALUE",
    "predict MODEL text decodng.seed=2": "A setting is written decoding.KEY=VALUE",
    "predict MODEL -": "To read standard input, give no texts",
    "list --task taging": "Did you mean 'tagging'",
    "info ./missing": "No such model directory",
    "recipes ner-english": "Did you mean 'ner-en'",
    "evaluate MODEL missing.csv": "No such file or directory: 'missing.csv'",
    "evaluate MODEL ~missing.csv": "No such file or directory",
    "evaluate MODEL sample-ticket": "sample-tickets",
    "evaluate MODEL empty.csv": "empty.csv",
    "evaluate MODEL ragged.csv": "ragged.csv line 3",
    "evaluate TAGGER short.conll": "short.conll line 2",
    "evaluate MODEL good.csv --split test": "has no test split",
    "evaluate MODEL good.csv optim.lr=1": "does not apply to evaluate",
    "train ner-english --out out": "Did you mean 'ner-en'",
    "train missing.yaml --out out": "No such file: missing.yaml",
    "train tabs.yaml --out out": "tabs.yaml line 3 is not valid YAML",
    "train twice.yaml --out out": "twice.yaml line 4 is not valid YAML: 'model' is given twice",
    "train code.yaml --out out": "code.yaml line 1 is not valid YAML",
    "train list.yaml --out out": "is not a recipe",
    "train sourceless.yaml --out out": "data.source is required",
    "train sourceless.yaml data.source=good.csv model.cell=lsmt --out out": "Did you mean 'lstm'",
    "train sourceless.yaml data.source=good.csv model.feed_back_tags=true --out out": "needs the jordan cell",
    "finetune MODEL good.csv": "Missing option '--out'",
    "finetune MODEL missing.csv --out out": "No such file or directory",
    "finetune MODEL unlabelled.csv --out failed": "unlabelled.csv line 32 has no label",
    f"{FINETUNE} lr": "A setting is written key=value",
    f"{FINETUNE} lr=0.1": "Did you mean 'optim.lr'",
    f"{FINETUNE} epochs=3": "Did you mean 'trainer.max_epochs'",
    f"{FINETUNE} optim.batch_size=3": "Did you mean 'data.batch_size'",
    f"{FINETUNE} modle.dropout=0": "Did you mean 'model.dropout'",
    f"{FINETUNE} optim.lr=fast": "Bad value 'fast' for optim.lr",
    f"{FINETUNE} model.dropout=1.5": "Bad value 1.5 for model.dropout",
    f"{FINETUNE} model.cell=gru": "fine-tuning cannot change it",
    f"{FINETUNE} task=tagging": "is a model for classification, not for tagging",
    f"{FINETUNE} trainer.max_epochs=ten": "Bad value 'ten' for trainer.max_epochs",
    f"{FINETUNE} trainer.max_epochs=1.5": "Bad value 1.5 for trainer.max_epochs",
    f"{FINETUNE} trainer.accumulate_grad_batches=0": "Bad value 0 for trainer.accumulate_grad_batches",
    f"{FINETUNE} trainer.limit_train_batches=\"'1.0'\"": "Bad value '1.0' for trainer.limit_train_batches",
    f"{FINETUNE} data.validation_fraction=0 trainer.accelerator=abacus": "abacus",
    f"{FINETUNE} card.splits=[tset]": "card.splits",
}


@pytest.mark.parametrize("command", CASES)
def test_cli_reports_usage_error_in_one_line(tmp_path, monkeypatch, command):
    models = {"MODEL": get_tiny_model_directory("classification"), "TAGGER": get_tiny_model_directory("tagging")}
    monkeypatch.chdir(tmp_path)
    write_classification_data(tmp_path, 30).rename("good.csv")
    write_csv(tmp_path / "unlabelled.csv", [*make_reviews(30), ("a text", "")])
    for name, content in FILES.items():
        Path(name).write_bytes(content)
    result = run_cli(*(models.get(word, word) for word in shlex.split(command)))
    assert result.status != 0
    assert result.out == ""
    (line,) = result.err.splitlines()
    assert line.startswith("rnnhub: ")
    assert CASES[command] in line
    assert not Path("out").exists()
