"""Model-written files whose layout or fields determine the result, read through the public API."""

import json

import datasets
import pytest

import rnnhub
from rnnhub import ClassificationDataModule, ClassificationModule, RnnhubError, TaggingDataModule, TaggingModule
from rnnhub.data.formats.tables import TextSettings
from rnnhub.data.readers.annotation import AnnotationProbe
from rnnhub.data.readers.tagging import TaggedTextSettings, read_tagged_texts
from rnnhub.data.sources import open_splits
from rnnhub.text.schemes import infer_corpus_scheme
from rnnhub.workflows.predict import predict_table

ONE_STEP = {"trainer.max_steps": 1}
TRAINING_ROWS = "text,label\n" + "".join(f"text {index},{index % 2}\n" for index in range(20))


def write_file(path, content):
    path.write_bytes((content if isinstance(content, str) else "\n".join(map(json.dumps, content))).encode())
    return path


def read_records(path, content, **settings):
    source = open_splits(write_file(path, content))["train"]
    return [record[1:3] for record in read_tagged_texts(source, TaggedTextSettings(**settings))]


def make_prodigy_row(text, **spans):
    tokens = [{"text": word, "id": index} for index, word in enumerate(text.split())]
    span_records = [{"start": start, "end": end, "label": label} for label, (start, end) in spans.items()]
    return {"text": text, "tokens": tokens} | ({"spans": span_records} if spans else {}) | {"answer": "accept"}


PRODIGY_LABELS = [
    {"text": "A wonderful film.", "label": "positive", "answer": "accept"},
    {"text": "A dull, lifeless mess.", "label": "positive", "answer": "reject"},
    {"text": "Awful and boring.", "label": "negative", "answer": "accept"},
    {"text": "A joy to watch.", "label": "negative", "answer": "reject"},
]
PRODIGY_SPANS = [
    make_prodigy_row("Laura Becker visited Paris on Monday.", PER=(0, 12), LOC=(21, 26)),
    make_prodigy_row("The firm opened an office in Berlin last year.", LOC=(29, 35)),
    make_prodigy_row("Peter Jones flew to Madrid with his team.", PER=(0, 11), LOC=(20, 26)),
    make_prodigy_row("Nothing happened at all."),
]
FASTTEXT = "__label__positive A wonderful film\n__label__negative Dull and slow\n__label__positive Great fun\n"
CRLF_SPANS = (
    'text,label\r\n"Dear team,\r\n\r\nplease note:\r\nLaura Becker is in Paris on a visit today.\r\nThanks a lot",'
    '"[{""start"": 28, ""end"": 40, ""text"": ""Laura Becker"", ""labels"": [""PER""]}, '
    '{""start"": 47, ""end"": 52, ""text"": ""Paris"", ""labels"": [""LOC""]}]"\r\n'
)
NUMBERED_WORDS = (
    "1\tHello\tO\n\n1\tLaura\tB-PER\n2\tBecker\tI-PER\n3\tvisited\tO\n4\tParis\tB-LOC\n\n"
    "1\tHe\tO\n2\tleft\tO\n3\tBerlin\tB-LOC\n\n"
)
NESTED_TAGS = (
    "1\tLaura\tB-PER\tO\n2\tBecker\tI-PER\tO\n3\tvisited\tO\tO\n4\tParis\tB-LOC\tO\n5\t.\tO\tO\n\n"
    "1\tBayern\tB-ORG\tB-LOC\n2\tMunich\tI-ORG\tB-LOC\n3\twon\tO\tO\n4\tin\tO\tO\n5\tRome\tB-LOC\tO\n\n"
)
IO_TAGS = "Laura\tPER\nBecker\tPER\nvisited\tO\nParis\tLOC\n.\tO\n\nHe\tO\nleft\tO\nBerlin\tLOC\n\n"


@pytest.mark.parametrize(
    ("model", "name", "content", "row_count"),
    [
        pytest.param("sentiment-en", "a.jsonl", PRODIGY_LABELS, 2, id="prodigy-labels"),
        pytest.param("sentiment-en", "a.jsonl", PRODIGY_LABELS[:2], 1, id="prodigy-one-label"),
        pytest.param("sentiment-en", "a.txt", FASTTEXT, 3, id="fasttext"),
        pytest.param("ner-en", "a.jsonl", PRODIGY_SPANS, 4, id="prodigy-spans"),
        pytest.param("ner-en", "a.csv", CRLF_SPANS, 1, id="crlf"),
        pytest.param("ner-en", "a.conll", NUMBERED_WORDS, 3, id="numbered-words"),
        pytest.param("ner-en", "a.tsv", IO_TAGS, 2, id="io-tags"),
    ],
)
def test_evaluate_scores_the_gold_annotations(tmp_path, model, name, content, row_count):
    report = rnnhub.evaluate(model, write_file(tmp_path / name, content))
    assert (report["f1" if model == "ner-en" else "accuracy"], report["rows"]) == (1, row_count)


def test_evaluate_refuses_two_tag_columns(tmp_path):
    path = write_file(tmp_path / "a.tsv", NESTED_TAGS)
    with pytest.raises(RnnhubError, match=r"data.tag_column to 2 or to -1"):
        rnnhub.evaluate("ner-en", path)
    assert rnnhub.evaluate("ner-en", path, {"data.tag_column": 2})["f1"] == 1


@pytest.mark.slow
def test_finetune_reads_label_studio_choices_beside_an_unlabelled_test_split(tmp_path):
    cases = [
        ("I was charged twice", "billing"),
        ("The app crashes and I was charged", '"{""choices"": [""billing"", ""bug""]}"'),
        ("The app crashes", "bug"),
    ]
    rows = "".join(f'{index},"{text}, case {index}",{label}\r\n' for index, (text, label) in enumerate(cases * 4))
    splits = {
        "train": write_file(tmp_path / "a.csv", f"id,text,label\r\n{rows}"),
        "test": write_file(tmp_path / "b.csv", "id,text\n1,Help\n"),
    }
    rnnhub.finetune("base-en", splits, tmp_path / "out", ONE_STEP)
    config = rnnhub.pipeline(tmp_path / "out").model.config
    assert (list(config.labels), config.multi_label) == (["billing", "bug"], True)


@pytest.mark.parametrize(
    ("data_class", "name", "content", "is_skipped"),
    [
        (ClassificationDataModule, "test.csv", "text,label\na,-1\nb,-1\n", True),
        (ClassificationDataModule, "test.csv", "text,label\na,\nb,\n", True),
        (ClassificationDataModule, "test.tsv", "index\tsentence\n0\ta film\n", True),
        (ClassificationDataModule, "test.jsonl", [{"text": "a", "label": None}, {"text": "b"}], True),
        (ClassificationDataModule, "test.csv", "text,label\na,\nb,1\n", False),
        (ClassificationDataModule, "test.csv", "text,label\n", False),
        (TaggingDataModule, "test.conll", "to\nOslo\n\nhi\n", True),
        (TaggingDataModule, "test.conllu", "1\thi" + "\t_" * 8, True),
        (TaggingDataModule, "test.jsonl", [{"tokens": ["a", "b"], "tags": [-1, -1]}], True),
        (TaggingDataModule, "test.jsonl", [{"tokens": ["a", "b"]}], True),
        (TaggingDataModule, "test.jsonl", [{"text": "a", "spans": []}], False),
        (TaggingDataModule, "test.conll", "to\nOslo B-LOC\n", False),
    ],
)
def test_splits_omit_only_a_wholly_unlabelled_test_split(tmp_path, data_class, name, content, is_skipped):
    train = ("train.conll", IO_TAGS) if data_class is TaggingDataModule else ("train.csv", TRAINING_ROWS)
    data = data_class(write_file(tmp_path / train[0], train[1]), test=write_file(tmp_path / name, content))
    assert ("test" not in data.splits) == is_skipped


def test_splits_treat_minus_one_as_a_class_if_training_does(tmp_path):
    labels = datasets.ClassLabel(names=["neg", "pos"])
    test = datasets.Dataset.from_dict({"text": ["a"], "label": [-1]})
    train = write_file(tmp_path / "a.csv", TRAINING_ROWS.replace(",0", ",-1"))
    assert "test" in ClassificationDataModule(train, test=test).splits
    assert "test" not in ClassificationDataModule(train, test=test.cast_column("label", labels)).splits


@pytest.mark.parametrize(
    "columns", ["text,text_pair", "question,sentence", "Sentence1,Sentence2", "premise,hypothesis"]
)
def test_text_pairs_are_refused_unless_one_column_is_chosen(tmp_path, columns):
    path = write_file(tmp_path / "a.csv", f"{columns},label\na,b,x\n")
    with pytest.raises(RnnhubError, match=r"text pair.*data.text_column"):
        ClassificationDataModule(path).count_rows("train")
    with pytest.raises(RnnhubError, match=r"text pair.*data.text_column"):
        list(predict_table(iter, path, TextSettings()))
    data = ClassificationDataModule(path, text_column=columns.split(",")[1])
    assert [record.text for record in data.iter_source_records("train")] == ["b"]


def test_float_labels_are_refused_unless_declared_classes(tmp_path):
    path = write_file(tmp_path / "a.csv", TRAINING_ROWS.replace(",0", ",0.5"))
    with pytest.raises(RnnhubError, match=r"float labels such as 0.5.*data.float_labels=classes"):
        ClassificationModule(hidden_size=4).build_model(ClassificationDataModule(path))
    (module := ClassificationModule(hidden_size=4)).build_model(ClassificationDataModule(path, float_labels="classes"))
    assert list(module.config.labels) == ["0.5", "1"]


def test_tagger_learns_io_tags_as_entities(tmp_path):
    data = TaggingDataModule(write_file(tmp_path / "a.conll", IO_TAGS), validation_fraction=0)
    (module := TaggingModule(hidden_size=4)).build_model(data)
    assert list(module.config.labels) == ["LOC", "PER"]
    assert data.get_dataset("train", module.model).values["gold"].tolist() == [0, 2, 1, 3, 4, 0, 2, 3, 0]


@pytest.mark.parametrize(
    ("tag_counts", "expected"),
    [({"PER": 2, "O": 1}, "IO"), ({"A": 1, "O": 5}, "IO"), ({"N": 9, "V": 5, "O": 3}, "plain"), ({"NN": 1}, "plain")],
)
def test_infer_corpus_scheme_distinguishes_outside_from_pronoun_tag(tag_counts, expected):
    assert infer_corpus_scheme(tag_counts) == expected


def test_conllu_underscore_is_no_tag(tmp_path):
    path, content = tmp_path / "a.conllu", "1\thi\t_\t_\tUH\t_\t0\troot\t_\t_\n"
    with pytest.raises(RnnhubError, match=r"line 1 has no tag for word 1.*data.tag_column"):
        read_records(path, content)
    assert read_records(path, content, tag_column="xpos") == [(["hi"], ["UH"])]
    unlabelled = AnnotationProbe(open_splits(path)["train"], {})
    assert (list(unlabelled.iter_texts()), unlabelled.select_annotated()) == (["hi"], None)


@pytest.mark.parametrize(
    ("opening", "sentence"),
    [
        ("hi UH O O", "Oslo NNP B-NP B-LOC\nwon VBD B-VP O"),
        ("0 hi O", "0 Oslo B-LOC\n1 won O"),
        ("1.0 hi O", "1.0 Oslo B-LOC\n2.0 won O"),
        ("7 1 hi O", "8 1 Oslo B-LOC\n8 2 won O"),
        ("O hi", "B-LOC Oslo\nO won"),
    ],
)
def test_conll_layout_is_inferred_from_the_whole_file(tmp_path, opening, sentence):
    records = read_records(tmp_path / "a.conll", f"{opening}\n\n" * 30 + sentence)
    assert records == [(["hi"], ["O"])] * 30 + [(["Oslo", "won"], ["B-LOC", "O"])]


def test_conll_first_word_with_a_mistyped_tag_is_no_title(tmp_path):
    assert read_records(tmp_path / "a.conll", "Oslo LOC\nwon O\nit B-X\n")[0][0] == ["Oslo", "won", "it"]


def test_table_layout_is_inferred_from_all_rows(tmp_path):
    rows = [{"tokens": ["hi"], "tags": ["O"]}] * 30 + [{"tokens": ["to", "Oslo"], "tags": ["O", "B-LOC"]}]
    assert len(read_records(tmp_path / "a.jsonl", rows)) == 31
    for first, key in ({"text": "hi"}, "spans"), ({"text": "hi", "label": []}, "label"):
        records = read_records(tmp_path / "a.jsonl", [first] * 1100 + [{"text": "Oslo", key: [[0, 4, "LOC"]]}])
        assert records == [("hi", [])] * 1100 + [("Oslo", [(0, 4, "LOC")])]
        assert AnnotationProbe(open_splits(tmp_path / "a.jsonl")["train"], {}).annotation_type == "tags"


def test_word_rows_are_joined_across_a_row_with_only_an_id(tmp_path):
    content = "sentence_id,word,tag\n1,to,O\n1,Oslo,B-LOC\n1,,\n2,hi,O\n2,there,O\n"
    expected = [(["to", "Oslo"], ["O", "B-LOC"]), (["hi", "there"], ["O", "O"])]
    assert read_records(tmp_path / "a.csv", content) == expected


def test_spans_under_another_key_than_in_other_rows_are_refused(tmp_path):
    rows = [{"text": "Oslo", key: [[0, 4, "LOC"]]} for key in ("spans", "entities")]
    with pytest.raises(RnnhubError, match="line 2 has no 'spans'"):
        read_records(tmp_path / "a.jsonl", rows)


@pytest.mark.parametrize("start", [3, 4, 2], ids=["code-points", "utf-16", "crlf-as-one"])
def test_span_offsets_follow_the_quoted_text(tmp_path, start):
    row = {"text": "🎿\r\nOslo won", "spans": [{"start": start, "end": start + 4, "text": "Oslo", "label": "LOC"}]}
    assert read_records(tmp_path / "a.jsonl", [row]) == [(row["text"], [(3, 7, "LOC")])]


def test_span_with_other_text_than_its_offsets_is_refused(tmp_path):
    row = {"text": "to Oslo", "spans": [{"start": 3, "end": 6, "text": "Oslo", "label": "LOC"}]}
    with pytest.raises(
        RnnhubError, match="line 1 has a span with the text 'Oslo', but its offsets 3 to 6 select 'Osl'"
    ):
        read_records(tmp_path / "a.jsonl", [row])


def test_read_texts_normalises_line_endings_inside_fields(tmp_path):
    (path := tmp_path / "texts.csv").write_bytes(b'text\r\n"one\r\ntwo"\r\nthree\r\n')
    data = rnnhub.LanguageModelingDataModule(path, validation_fraction=0)
    assert [record.text for record in data.iter_records("train")] == ["one\ntwo", "three"]
