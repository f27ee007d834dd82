import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import rnnhub
from rnnhub.data.formats.bracketed_trees import MAX_CHARACTERS, MAX_DEPTH, detokenize_words, parse_tree
from rnnhub.tasks.trees.metrics import RATE_METRICS
from rnnhub.tasks.trees.parser import SpanParser
from rnnhub.tasks.trees.preprocessing import compute_split_targets
from rnnhub.tasks.trees.tokenization import MAX_SENTENCE_CHARACTERS, tokenize_sentences
from tests.helpers import (
    fit_tiny_module,
    get_tiny_model_directory,
    make_data_module,
    make_quiet_trainer,
    make_tiny_module,
    run_cli,
    write_csv,
    write_lines,
)
from tests.synthetic.trees import make_bracketed_trees, write_tree_data

FRAGMENTS = st.sampled_from(
    [" isn't ", "great. The ", "\r\n", "Zu\u0308rich", "👩‍👩‍👧", "\u200b", "上海。", "\ud83d", "\x1c"]
)


@pytest.fixture(scope="module")
def pipeline():
    return rnnhub.pipeline(get_tiny_model_directory("trees"))


def get_phrases(tree):
    return [(tree["text"][node["start"] : node["end"]], node["label"]) for node in tree["nodes"]]


def get_structure(tree):
    return [(node["start"], node["end"], node["children"]) for node in tree["nodes"]]


def make_approx(tree):
    return tree | {"nodes": [node | {"score": pytest.approx(node["score"], abs=1e-5)} for node in tree["nodes"]]}


def test_labels_match_transformers_format(pipeline):
    best = {"label": "neg", "score": pytest.approx(1, abs=0.2)}
    text, tree = "a film is not great.", "(((a) (film)) (((is) ((not) (great))) (.)))"
    assert pipeline(text) == pipeline(tree) == [best]
    assert pipeline([text, tree]) == [best, best]
    assert pipeline([text], top_k=1) == [[best]]
    scores = [result["score"] for result in pipeline(text, top_k=None)]
    assert (len(scores), sum(scores), scores) == (3, pytest.approx(1), sorted(scores, reverse=True))
    with pytest.raises(rnnhub.RnnhubError, match="top_k must be a positive integer"):
        pipeline(text, top_k=0)


def test_parse_predicts_tree_and_labels_from_raw_text(pipeline):
    for bracketed in make_bracketed_trees(20, seed=1):
        words, nodes = parse_tree(bracketed, "")
        detokenized = detokenize_words(words)
        expected = [(detokenized.text[slice(*detokenized.get_offsets(node))], node.label) for node in nodes]
        assert get_phrases(pipeline.parse(bracketed)) == expected
        assert pipeline.parse(detokenized.text) == make_approx(pipeline.parse(bracketed))


def test_parse_keeps_bracketed_structure_and_ignores_input_labels(pipeline):
    tree = pipeline.parse("( (S (NP (DT -LRB-) (JJ a) (NN film) (X -RRB-)) (VP (VB great))))")
    assert tree["text"] == "(a film) great"
    leaves = [(0, 1, []), (1, 2, []), (3, 7, []), (7, 8, [])]
    assert get_structure(tree) == [*leaves, (0, 8, [0, 1, 2, 3]), (9, 14, []), (9, 14, [5]), (0, 14, [4, 6])]
    assert tree == pipeline.parse("(((-LRB-) (a) (film) (-RRB-)) ((great)))")


def test_bracketed_option_overrides_detection(pipeline):
    assert pipeline.parse("(not great)")["text"] == "(not great)"
    assert pipeline.parse("(not great)", bracketed=True)["text"] == "great"
    damaged = "(1 (2 a) (3 film)"
    with pytest.raises(rnnhub.RnnhubError, match="Input 1 is not a bracketed tree.*set bracketed to false"):
        pipeline(["fine", damaged])
    assert pipeline.parse(damaged, bracketed=False)["text"] == damaged
    with pytest.raises(rnnhub.RnnhubError, match="bracketed must be True, False or None; got 'false'"):
        pipeline("(not great)", bracketed="false")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('It\'s "fun" (and/or $9.50), but DOESN’T last...', 'It \'s " fun " ( and/or $ 9.50 ) , but DOES N’T last ...'),
        ("It 's what we 've seen , is n't it 'so'", "It 's what we 've seen , is n't it ' so '"),
        ("Mr. O'Hara cannot, won't--well-made?!", "Mr. O'Hara can not , wo n't -- well-made ?!"),
        (
            "the U.S. kids' 'small' 1,000 go\u200bod \u200b👍🏽👩‍👩‍👧上海",
            "the U.S. kids ' ' small ' 1,000 go\u200bod 👍🏽 👩‍👩‍👧 上 海",
        ),
    ],
)
def test_tokenize_sentences_follows_treebank_conventions(text, words):
    (sentence,) = tokenize_sentences(text)
    assert sentence.words == words.split(" ")


@given(text=st.lists(FRAGMENTS | st.text(max_size=6)).map("".join))
def test_parse_returns_one_tree_covering_all_words(pipeline, text):
    nodes = pipeline.parse(text, bracketed=False)["nodes"]
    assert sorted(child for node in nodes for child in node["children"]) == list(range(len(nodes) - 1))
    for index, node in enumerate(nodes):
        if children := [nodes[child] for child in node["children"]]:
            assert max(node["children"]) < index
            assert (node["start"], node["end"]) == (children[0]["start"], children[-1]["end"])
            assert all(left["end"] <= right["start"] for left, right in itertools.pairwise(children))
    leaves = "".join(text[node["start"] : node["end"]] for node in nodes if not node["children"])
    assert [*filter(str.isalnum, leaves)] == [*filter(str.isalnum, text)]
    assert pipeline(text, bracketed=False) == [pytest.approx({key: nodes[-1][key] for key in ("label", "score")})]


def test_pipeline_averages_logits_of_separate_sentences(pipeline):
    sentences = ["The film is great.", "A plot was dull.", "The end is lovely."]
    tree = pipeline.parse(text := " " + "\n\n".join(sentences))
    assert [get_phrases(tree)[child][0] for child in tree["nodes"][-1]["children"]] == sentences

    def predict_scores(text):
        return torch.tensor([r["score"] for r in sorted(pipeline(text, top_k=None), key=lambda r: r["label"])])

    torch.testing.assert_close(
        predict_scores(text), torch.stack([*map(predict_scores, sentences)]).log().mean(0).softmax(0)
    )
    torch.testing.assert_close(predict_scores(f"***\n{text}\n---"), predict_scores(text))
    torch.testing.assert_close(predict_scores("---\n---"), predict_scores("---"))


def test_parse_is_batch_invariant(pipeline):
    inputs = [*make_bracketed_trees(5), "", "the " * 150, "great " * 40, "A film is dull. The end was not."]
    trees = pipeline.parse(inputs)
    assert trees == [make_approx(pipeline.parse(each)) for each in inputs]


def test_parse_handles_long_and_deep_inputs(pipeline, monkeypatch):
    deep = pipeline.parse("(1 (2 a) " * (MAX_DEPTH - 1) + "(2 film)" + ")" * (MAX_DEPTH - 1))
    assert len(json.loads(json.dumps(deep))["nodes"]) == 2 * MAX_DEPTH - 1
    assert pipeline.parse(pipeline.format_columns(deep)["tree"]) == deep

    shapes, encode_words = [], pipeline.model.encode_words
    monkeypatch.setattr(
        pipeline.model, "encode_words", lambda ids, *args: shapes.append(ids.shape) or encode_words(ids, *args)
    )
    nodes = pipeline.parse("A film. " * 600 + "a " * 3000)["nodes"]
    assert sum(not node["children"] for node in nodes) == 4800
    assert max(time for _, time in shapes) <= MAX_SENTENCE_CHARACTERS
    assert sum(rows * time for rows, time in shapes) < 10 * 4800  # short sentences are not padded to the longest
    with pytest.raises(rnnhub.RnnhubError, match="Input 0 is past the limit of 250,000 characters"):
        pipeline(["a" * (MAX_CHARACTERS + 1)])


def test_span_parser_decoding_matches_training_scores():
    parser, words = SpanParser(4, 8), torch.randn(2, 9, 4)
    first, last, keys = (part[1] for part in parser(words))
    splits = compute_split_targets(parser.parse(words, [9, 7])[1])
    expected = 0
    for start, gap, end in splits:
        scores = torch.stack([keys[k] @ (first[start] + last[end - 1]).relu() for k in range(start + 1, end)])
        assert scores.argmax() == gap - start - 1
        expected -= scores.log_softmax(0)[gap - start - 1]
    batch = torch.zeros(2, 6, 3, dtype=torch.int64).index_copy(0, torch.tensor(1), torch.tensor(splits[None]).long())
    torch.testing.assert_close(parser.compute_loss(words, batch, torch.tensor([0, 6])), expected)
    assert compute_split_targets(parse_tree("((a) ((b)) (c) (d))", "").nodes).tolist() == [
        [0, 1, 4],
        [1, 2, 4],
        [2, 3, 4],
    ]


@pytest.mark.parametrize("leaf_context", [False, True])
def test_phrase_depends_on_sentence_only_with_leaf_context(tmp_path, leaf_context):
    (module := make_tiny_module("trees", leaf_context=leaf_context)).build_model(
        make_data_module("trees", write_tree_data(tmp_path, 20))
    )
    one, other = rnnhub.pipeline(module.model).parse([f"(((a) (film)) ({word}))" for word in ("great", "dull")])
    assert (one["nodes"][2]["score"] == pytest.approx(other["nodes"][2]["score"], abs=1e-6)) != leaf_context


def test_loss_applies_root_weight_and_skips_unlabeled_nodes(tmp_path):
    def compute_loss(tree, **settings):
        module = rnnhub.TreeModule.from_pretrained(get_tiny_model_directory("trees"), **settings)
        return module.score(make_data_module("trees", {"test": write_lines(tmp_path / "a.txt", [tree])}), "test")[
            "loss"
        ]

    labels = rnnhub.pipeline(get_tiny_model_directory("trees"))("((a) (film))", top_k=None)
    mean_nll = -torch.tensor(labels[-1]["score"]).log().item() / 3  # the loss is a mean over the three nodes
    assert compute_loss("((a) (film))") == 0
    assert compute_loss(f"({labels[-1]['label']} (a) (film))") == pytest.approx(mean_nll, rel=1e-4)
    assert compute_loss(f"({labels[-1]['label']} (a) (film))", root_weight=3) == pytest.approx(3 * mean_nll, rel=1e-4)


def test_evaluate_computes_expected_rates(tmp_path, caplog):
    trees = [
        "(pos (mid (mid a) (mid film)) (pos (pos (mid is) (pos great)) (mid .)))",
        "(new ((a) (film)) ((is) ((dull) (.))))",  # a label that the model lacks, and a phrase that the parser misses
        "(((a) (neg film)) (((is) (dull)) (.)))",
    ]
    report = rnnhub.evaluate(get_tiny_model_directory("trees"), write_lines(tmp_path / "a.txt", trees))
    expected = {"accuracy": 1 / 2, "raw_text_accuracy": 1 / 2, "node_accuracy": 9 / 11, "phrase_recall": 8 / 9}
    assert {name: report[name] for name in expected} == pytest.approx(expected)
    assert "1 trees have no label at the root" in caplog.text
    assert "scored as errors: new" in caplog.text


@pytest.mark.parametrize(
    ("tree", "rates"),
    [("(pos (a) (film))", RATE_METRICS[:3]), ("((a) (mid film))", ("node_accuracy",)), ("((a) (film))", ())],
)
def test_evaluate_omits_rate_with_zero_support(tmp_path, tree, rates):
    path = write_lines(tmp_path / "a.txt", [tree])
    assert (
        tuple(name for name in rnnhub.evaluate(get_tiny_model_directory("trees"), path) if name in RATE_METRICS)
        == rates
    )
    compute_monitor_value = rnnhub.TreeModule().compute_monitor_value
    assert compute_monitor_value(dict.fromkeys(rates, 1) | {"loss": 1}) > compute_monitor_value(
        dict.fromkeys(rates, 1) | {"loss": 2}
    )


def test_finetuning_continues_without_root_accuracy(tmp_path):
    path = write_lines(tmp_path / "a.txt", [f"((a) ({'neg' if n % 2 else 'pos'} film{n}))" for n in range(10)])
    result = run_cli(
        "finetune", get_tiny_model_directory("trees"), path, "trainer.max_epochs=1", "--out", tmp_path / "out"
    )
    assert "validation node_accuracy" in result.err
    assert {score.metric for score in rnnhub.from_pretrained(tmp_path / "out").about.scores} == {"node_accuracy"}


def test_formatted_trees_round_trip_labels(tmp_path):
    pipeline = rnnhub.pipeline("sentiment-tree-en")
    trees = [
        pipeline.format_columns(tree)["tree"]
        for tree in pipeline.parse(["A masterpiece (really)!", "The worst film ever."])
    ]
    assert "very_positive" in trees[0]
    assert rnnhub.evaluate("sentiment-tree-en", path := write_lines(tmp_path / "a.txt", trees))["node_accuracy"] == 1
    module = rnnhub.TreeModule.from_pretrained("sentiment-tree-en")
    assert set(module.infer_settings(make_data_module("trees", path))["labels"]) <= set(module.config.labels)


def test_label_names_rename_numeric_labels(tmp_path):
    path = write_lines(tmp_path / "a.txt", [t.replace("neg", "0").replace("pos", "1") for t in make_bracketed_trees(2)])
    with pytest.raises(rnnhub.RnnhubError, match="data.label_names renames them"):
        rnnhub.evaluate(get_tiny_model_directory("trees"), write_lines(tmp_path / "b.txt", ["(0 (1 a))"]))
    result = run_cli(
        "evaluate", get_tiny_model_directory("trees"), path, "data.label_names={0: neg, 1: pos, mid: null}", "--json"
    )
    assert json.loads(result.out)["accuracy"] == 1
    (sentence,) = make_data_module("trees", {"test": tmp_path / "b.txt"}, label_names="sst5").iter_records("test")
    assert [node.label for node in sentence.nodes] == ["negative", "very negative"]
    (sentence,) = make_data_module("trees", {"test": tmp_path / "b.txt"}, label_names={0: 5, 1: None}).iter_records(
        "test"
    )
    assert [node.label for node in sentence.nodes] == ["", "5"]


def test_training_rejects_unlabeled_or_unbracketed_data(tmp_path):
    with pytest.raises(rnnhub.RnnhubError, match="a.txt has no labels"):
        fit_tiny_module("trees", write_lines(tmp_path / "a.txt", ["((a) (b))"]))
    with pytest.raises(rnnhub.RnnhubError, match="a.csv line 2 is not a bracketed tree"):
        fit_tiny_module("trees", write_csv(tmp_path / "a.csv", [("A great film.", "pos")]))


@pytest.mark.parametrize("settings", [{}, {"embedding_size": "one-hot", "tokenizer": "word"}], ids=str)
def test_finetuning_keeps_weights_and_learns_new_labels_and_words(tmp_path, settings):
    fit_tiny_module("trees", write_tree_data(tmp_path), epochs=2, **settings).save_pretrained(tmp_path / "base")
    module, base = rnnhub.TreeModule.from_pretrained(tmp_path / "base", lr=0.03), rnnhub.pipeline(tmp_path / "base")
    path = write_lines(tmp_path / "new.txt", make_bracketed_trees(120, 1, {"angry": ["злой"], "pos": ["great"]}))
    module.build_model(data := make_data_module("trees", path))
    assert module.config.labels == ("angry", "mid", "neg", "pos")
    assert torch.equal(module.model.head.weight[1:], base.model.head.weight)
    assert get_structure(rnnhub.pipeline(module.model).parse("a old film is dull.")) == get_structure(
        base.parse("a old film is dull.")
    )
    make_quiet_trainer(max_epochs=4).fit(module.train(), data)
    assert rnnhub.pipeline(module.model)("a film is злой.")[0]["label"] == "angry"


def test_encoder_is_initialized_from_language_model(tmp_path):
    module = rnnhub.TreeModule.from_pretrained(base_directory := get_tiny_model_directory("language_modeling"))
    module.build_model(make_data_module("trees", write_tree_data(tmp_path, 20)))
    assert torch.equal(
        module.model.encoder.rnn.weight_hh_l0, rnnhub.from_pretrained(base_directory).encoder.rnn.weight_hh_l0
    )
    assert len(rnnhub.pipeline(module.model).parse("a film is dull.")["nodes"]) == 9


def test_sentiment_tree_en_follows_negation_and_contrast():
    negated, contrast = rnnhub.pipeline("sentiment-tree-en").parse(
        ["It isn’t very funny.", "The plot is thin, but the acting is wonderful."]
    )
    assert {("very funny", "positive"), (negated["text"], "negative")} <= set(get_phrases(negated))
    assert {("The plot is thin", "negative"), (contrast["text"], "positive")} <= set(get_phrases(contrast))


def test_cli_prints_full_trees(pipeline):
    command, text = ("predict", get_tiny_model_directory("trees"), "decoding.tree=true"), "a film is dull."
    assert json.loads(run_cli(*command, text, "--json").out) == pipeline.parse(text)
    label, _, tree = run_cli(*command, text).out.strip().split("\t")
    assert (label, tree) == ("neg", "(neg (mid (mid a) (mid film)) (neg (neg (mid is) (neg dull)) (mid .)))")
