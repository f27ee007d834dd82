from rnnhub.data.readers.tagging import SpannedText
from rnnhub.tasks.tagging.augment import (
    AugmentSettings,
    generate_punctuated_copies,
    generate_swapped_copies,
    generate_text_variants,
)
from tests.helpers import fit_tiny_module, make_data_module, write_tagging_data

ROWS = [
    SpannedText("line 1", "Groß met Ada .", [(0, 4, "PER"), (9, 12, "PER")]),
    SpannedText("line 2", "Oslo", [(0, 4, "LOC")]),
]


def generate_variants(**settings):
    rows = generate_text_variants(ROWS, AugmentSettings(**settings), seed=0)
    return [(row.text, [(row.text[start:end], label) for start, end, label in row.spans]) for row in rows]


def test_case_copies_update_spans_when_length_changes():
    assert generate_variants(upper_case_copies=1)[0] == ("GROSS MET ADA .", [("GROSS", "PER"), ("ADA", "PER")])
    assert generate_variants(lower_case_copies=2)[2:] == [("oslo", [("oslo", "LOC")])] * 2


def test_passage_copies_join_adjacent_rows():
    assert generate_variants(passage_copies=1)[-1] == (
        "Groß met Ada . Oslo ",
        [("Groß", "PER"), ("Ada", "PER"), ("Oslo", "LOC")],
    )


def get_span_values(row):
    return tuple((row.text[start:end], label) for start, end, label in row.spans)


def test_swapped_copies_keep_label_and_intent():
    rows = [
        SpannedText("line 1", "play Yes by Bo", [(5, 8, "song"), (12, 14, "artist")], "Play"),
        SpannedText("line 2", "Let It Be now", [(0, 9, "song")], "Play"),
        SpannedText("line 3", "rate Help", [(5, 9, "song")], "Rate"),
        SpannedText("line 4", "stop", [], "Play"),
    ]
    copies = list(generate_swapped_copies(rows, AugmentSettings(swapped_copies=10), seed=0))
    assert len(copies) == 30
    assert {(row.text, get_span_values(row), row.intent) for row in copies} == {
        *((f"play {song} by Bo", ((song, "song"), ("Bo", "artist")), "Play") for song in ("Yes", "Let It Be")),
        *((f"{song} now", ((song, "song"),), "Play") for song in ("Yes", "Let It Be")),
        ("rate Help", (("Help", "song"),), "Rate"),
    }


def test_punctuated_copies_keep_punctuation_off_span_edges():
    row = SpannedText("line 1", "what s on in st john s today", [(13, 22, "city"), (23, 28, "date")], "Events")
    copies = list(generate_punctuated_copies([row] * 10, AugmentSettings(punctuated_copies=10), seed=0))
    assert {row.intent for row in copies} == {"Events"}
    assert set(map(get_span_values, copies)) == {
        ((city, "city"), ("today", "date")) for city in ("st john's", "st, john's")
    }
    assert {"what's on in st john's today", "what's on, in st john's today"} <= {row.text[:-1] for row in copies}
    assert {row.text[-1] for row in copies} == set(".?!")


def test_passage_copies_have_no_intent():
    rows = [row._replace(intent="Meet") for row in ROWS]
    copies = generate_text_variants(rows, AugmentSettings(lower_case_copies=1, passage_copies=1), seed=0)
    assert [row.intent for row in copies] == ["Meet", None] * 2


def test_augmentation_applies_only_to_training_split(tmp_path):
    source = write_tagging_data(tmp_path, 100)
    model = fit_tiny_module("tagging", source, epochs=1).model
    data = make_data_module("tagging", source, upper_case_copies=1, lower_case_copies=0.5)
    assert len(data.get_dataset("validation", model)) == 10
    assert 90 * 2.3 < len(data.get_dataset("train", model)) < 90 * 2.7
    assert not data.get_dataset("train", model).metadata["warnings"]
