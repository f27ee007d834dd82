import functools
import gzip
import hashlib
import http.server
import io
import json
import random
import sys
import tarfile
import threading
import types
import zipfile
from unittest import mock

import pytest

from rnnhub import RnnhubError
from rnnhub.audio.reading import read_audio
from rnnhub.data import corpora as catalogue
from rnnhub.data.corpora import downloading, preparation, prose
from rnnhub.data.corpora.checksums import CONTENT_CHECKSUMS, DOWNLOAD_CHECKSUMS
from rnnhub.data.corpora.splitting import SPLITS, assign_split, join_lines, read_corpus_lines, split_by_group
from rnnhub.data.formats.files import read_lines
from rnnhub.data.formats.tables import TableSettings, TextSettings
from rnnhub.data.readers.classification import LabeledTextSettings, read_labeled_texts
from rnnhub.data.readers.forecasting import SeriesSettings, read_series
from rnnhub.data.readers.speech.layouts import open_speech_splits
from rnnhub.data.readers.speech.utterances import SpeechSettings
from rnnhub.data.readers.tagging import TaggedTextSettings, read_tagged_texts
from rnnhub.data.readers.text import read_texts
from rnnhub.data.readers.translation import PairSettings, expand_parallel_files, read_pairs
from rnnhub.data.readers.trees import TreebankSettings, read_trees
from rnnhub.data.sources import open_splits
from rnnhub.data.timeseries.sources import read_numeric_table

TREES = {
    "train": "(1 (2 It) (0 (2 (2 ca) (1 n't)) (3 work)))\n(4 (3 work) (4 (3 Good) (3 (3 fun) (2 !))))\n",
    "dev": "(4 (3 good) (3 fun))\n(2 (2 A) (2 film))\n",
    "test": "(0 (0 Bad) (2 .))\n",
}


@pytest.fixture
def github(tmp_path, monkeypatch):
    """A loopback mock of GitHub and OpenSLR. Yields a function that returns a corpus file's path on the server."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for host in ("GITHUB_FILES", "GITHUB_ARCHIVES", "OPENSLR"):
            monkeypatch.setattr(downloading, host, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(downloading, "RETRY_COUNT", 0)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("RNNHUB_DATA_DIR", str(tmp_path / "nothing"))

        def get_served_path(name, path=None):
            download = catalogue.CORPORA[name].source
            file = tmp_path / "served" / download.repository
            file /= f"{download.commit}/{path}" if path else f"zip/{download.commit}"
            file.parent.mkdir(parents=True, exist_ok=True)
            return file

        yield get_served_path
        server.shutdown()


@pytest.fixture
def no_checksums():
    """For tests that serve synthetic files under a corpus's name."""
    with mock.patch.dict(DOWNLOAD_CHECKSUMS, clear=True), mock.patch.dict(CONTENT_CHECKSUMS, clear=True):
        yield


def read_labeled_splits(name):
    parts = open_splits(name).items()
    return {split: [row[1:] for row in read_labeled_texts(part, LabeledTextSettings())] for split, part in parts}


@pytest.mark.usefixtures("no_checksums")
def test_locate_downloads_corpus_atomically_and_once(github):
    for split in ("train", "valid"):
        github("conll2003", f"data/{split}.txt").write_text(f"{split} O\n")
    with pytest.raises(RnnhubError, match=r"Cannot download conll2003.*404.*RNNHUB_DATA_DIR"):
        catalogue.locate("conll2003")

    github("conll2003", "data/test.txt").write_text("test O\n")
    directory = catalogue.locate("conll2003")
    assert (directory / "validation.conll").read_text() == "valid O\n"
    github("conll2003", "data/test.txt").unlink()
    assert list(open_splits("conll2003")) == ["train", "validation", "test"]


@pytest.mark.usefixtures("no_checksums")
def test_locate_downloads_parallel_files_by_split(github):
    for split in ("train", "valid", "test"):
        for file, line in {"seq.in": split, "seq.out": "O", "label": "Play"}.items():
            github("snips", f"data/snips/{split}/{file}").write_text(line)
    assert read_labeled_splits("snips")["validation"] == [("valid", "Play")]


@pytest.mark.usefixtures("no_checksums")
def test_sst_trains_on_distinct_phrases_outside_holdout(github):
    with zipfile.ZipFile(github("sst2", "trainDevTestTrees_PTB.zip"), "w") as archive:
        for split, trees in TREES.items():
            archive.writestr(f"trees/{split}.txt", trees)
    negative, positive = ["n't", "can't work", "It can't work"], ["work", "Good", "fun", "fun!", "work Good fun!"]
    binary_splits = read_labeled_splits("sst2")
    assert sorted(binary_splits["train"]) == sorted(
        [(t, "negative") for t in negative] + [(t, "positive") for t in positive]
    )
    assert (binary_splits["validation"], binary_splits["test"]) == ([("good fun", "positive")], [("Bad.", "negative")])
    assert read_labeled_splits("sst5")["validation"] == [("good fun", "very positive"), ("A film", "neutral")]
    assert open_splits("sst2")["train"].compute_fingerprint() != open_splits("sst5")["train"].compute_fingerprint()


@pytest.mark.usefixtures("no_checksums")
def test_locate_splits_single_file(github):
    sizes = {"train": 1_003_854, "validation": 55_769, "test": 55_771}
    parts = {split: str(index) * size for index, (split, size) in enumerate(sizes.items())}
    github("tiny_shakespeare", "data/tinyshakespeare/input.txt").write_text("".join(parts.values()))
    assert {path.stem: path.read_text() for path in catalogue.locate("tiny_shakespeare").glob("*.txt")} == parts


def test_locate_suggests_name_for_unknown_corpus():
    with pytest.raises(RnnhubError, match="Did you mean 'wnut17'"):
        catalogue.locate("wnut")


@pytest.mark.parametrize(("name", "sizes"), [("sst2", [77600, 872, 1821]), ("sst5", [159237, 1101, 2210])])
def test_sst_phrases_have_expected_sizes(corpora, name, sizes):
    assert catalogue.locate(name) == corpora.absolute() / "sst"
    assert [len(rows) for rows in read_labeled_splits(name).values()] == sizes


def read_split_lines(name, suffix=".txt"):
    directory = catalogue.locate(name)
    return {split: read_corpus_lines(directory, split + suffix) for split in SPLITS}


def serve_poems(github, poems):
    """Write 58 files, with `poems` in two whose numeric and lexicographic orders differ."""
    half = len(poems) // 2
    for start_index in range(0, 58_000, 1000):
        entries = [{"paragraphs": poem} for poem in {9000: poems[:half], 10_000: poems[half:]}.get(start_index, [])]
        github("tang_poems", f"全唐诗/poet.tang.{start_index}.json").write_text(json.dumps(entries))


def serve_reviews(github, reviews):
    with zipfile.ZipFile(github("imdb_unlabelled"), "w") as archive:
        archive.writestr("top/aclImdb/train/pos/0_9.txt", "Labelled.")
        for number, review in enumerate(reviews):
            archive.writestr(f"top/aclImdb/train/unsup/{number}_0.txt", review)


def mock_opencc(monkeypatch, convert):
    opencc = types.SimpleNamespace(OpenCC=lambda _: types.SimpleNamespace(convert=convert))
    monkeypatch.setitem(sys.modules, "opencc", opencc)


@pytest.mark.usefixtures("no_checksums")
def test_locate_downloads_gzipped_parallel_files(github):
    for stem in ("train", "val", "test_2016_flickr"):
        for language in ("de", "en"):
            file = github("multi30k", f"data/task1/raw/{stem}.{language}.gz")
            file.write_bytes(gzip.compress(f"{stem} {language}\n".encode()))
    rows = open_splits("multi30k")["validation"].iter_rows(TableSettings())
    assert [row.cells for row in rows] == [{"de": "val de", "en": "val en"}]


@pytest.mark.usefixtures("no_checksums")
def test_tang_poems_are_simplified_filtered_and_deduplicated(github, monkeypatch):
    serve_poems(github, [["白雲飛，", "山。"], ["□水。"], [], ["白云飛。山！"], ["月（一作日）。"], ["𬬻？"]])
    monkeypatch.setitem(sys.modules, "opencc", None)
    with pytest.raises(RnnhubError, match="pip install opencc"):
        catalogue.locate("tang_poems")

    mock_opencc(monkeypatch, lambda text: text.replace("雲", "云"))
    assert sorted(poem for poems in read_split_lines("tang_poems").values() for poem in poems) == [
        "白云飛，山。",
        "𬬻？",
    ]


@pytest.mark.usefixtures("no_checksums")
def test_imdb_unlabelled_selects_sample_from_repository(github, monkeypatch, tmp_path):
    monkeypatch.setattr(preparation, "IMDB_SAMPLE", sample := tmp_path / "sample.txt")
    github("imdb_unlabelled").write_bytes(b"PK cut short")
    with pytest.raises(RnnhubError, match="Cannot download imdb_unlabelled"):
        catalogue.locate("imdb_unlabelled")

    serve_reviews(github, ["One.", "Two.", "Three."])
    sample.write_text(" ".join(map(preparation.compute_review_id, ["Three.", "Labelled."])))
    with pytest.raises(RnnhubError, match=r"lacks 1 of its 2 reviews.*RNNHUB_DATA_DIR"):
        catalogue.locate("imdb_unlabelled")
    sample.write_text(" ".join(map(preparation.compute_review_id, ["Three.", "One."])))
    assert read_corpus_lines(catalogue.locate("imdb_unlabelled"), "train.txt") == ["Three.", "One."]


def test_imdb_subset_is_reproduced_from_repository(corpora, request):
    splits = read_labeled_splits("imdb_subset")
    assert [[label for _, label in rows].count("positive") for rows in splits.values()] == [5000, 1000, 2000]
    rows = [
        json.loads(line) for split in SPLITS for line in read_corpus_lines(corpora / "imdb_subset", f"{split}.jsonl")
    ]
    others = [{"id": name, "text": "Not in the sample."} for name in ("train/unsup/2237_0", "test/pos/12500_9")]
    with zipfile.ZipFile(request.getfixturevalue("github")("imdb_subset"), "w") as archive:
        for row in reversed(rows + others):
            archive.writestr(f"top/aclImdb/{row['id']}.txt", row["text"])
    assert read_labeled_splits("imdb_subset") == splits


def test_imdb_subset_rejects_incomplete_download(github):
    with zipfile.ZipFile(github("imdb_subset"), "w") as archive:
        archive.writestr("top/aclImdb/train/pos/2237_7.txt", "One of them.")
    with pytest.raises(RnnhubError, match=r"lacks 15,999 of its reviews.*RNNHUB_DATA_DIR"):
        catalogue.locate("imdb_subset")


@pytest.mark.usefixtures("no_checksums")
def test_derived_corpus_locates_each_source_and_tracks_changes(github, monkeypatch, tmp_path):
    for split in ("train", "valid", "test"):
        article = f" \n = {split} = \n \n = = Part = = \n \n It 's {split} . \n"
        github("wikitext2", f"word_language_model/data/wikitext-2/{split}.txt").write_text(article * 2)
    monkeypatch.setenv("RNNHUB_DATA_DIR", str(tmp_path))
    (tmp_path / "imdb_unlabelled").mkdir()
    held_out = []
    for count in (100, 200):
        reviews = join_lines(f"a {number}<br /><br />b {number}" for number in range(count))
        (tmp_path / "imdb_unlabelled" / "train.txt").write_text(reviews)
        texts = {split: join_lines(paragraphs) for split, paragraphs in read_split_lines("english_prose").items()}
        assert texts["validation"].count("valid\nPart\nIt's valid.\n") == 2
        assert all(sum(f"a {n}\nb {n}\n" in text for text in texts.values()) == 1 for n in range(count))
        held_out.append(set(texts["test"].splitlines()))
    assert held_out[0] < held_out[1]


@pytest.mark.usefixtures("no_checksums")
def test_broad_twitter_is_downloaded_by_split(github):
    for split in ("train", "dev", "test"):
        github("broad_twitter", f"train_dev_test_conll/btc.{split}").write_text(f"{split}\tO\n")
    assert read_split_lines("broad_twitter", ".conll") == {
        "train": ["train\tO"],
        "validation": ["dev\tO"],
        "test": ["test\tO"],
    }


def test_wikipedia_sentences_are_complete_and_keep_their_split(tmp_path):
    for split in SPLITS:
        (tmp_path / f"{split}.txt").write_text(f" \n = Title = \n \n It 's {split} . A <unk> left . Bo ran , too . \n")
    assert prose.prepare_wikipedia_sentences(tmp_path) == {
        f"{split}.txt": f"It's {split}.\nBo ran, too.\n" for split in SPLITS
    }


def test_derived_corpus_credits_all_sources():
    derived = catalogue.CORPORA["english_prose"]
    for source in (catalogue.CORPORA["wikitext2"], catalogue.CORPORA["imdb_unlabelled"]):
        assert all(getattr(source, field) in getattr(derived, field) for field in ("credit", "terms", "notes", "url"))
    assert derived.license == "other"


@pytest.mark.parametrize(
    "pair",
    [
        "a role @-@ playing game ( 1 @,@ 200 @.@ 5 km / h ) , <unk> 's | a role-playing game (1,200.5 km/h), <unk>'s",
        """He said " don 't , O 'Brien ! " and " go " . | He said "don't, O'Brien!" and "go".""",
        "the Giants ' coach was ' odd ' ; it ’ s [ sic ] | the Giants' coach was 'odd'; it’s [sic]",
        "at 17 : 00 in 1914 – 18 : $ 5 — 9 % of R & B | at 17:00 in 1914–18: $5—9% of R&B",
        "− 2 ° C . . . and May – June | −2°C... and May – June",
        "= = Early life ( 1 ) = = | Early life (1)",
    ],
)
def test_detokenize_wikitext_restores_spacing(pair):
    tokens, expected = pair.split(" | ")
    assert prose.detokenize_wikitext(f" {tokens} ") == expected


def test_split_review_paragraphs_restores_breaks():
    review = 'Mr.Bean of the U.S.Army\x85 is\tfun.I said "no."Then left!"Why" not<br /><br /> 3.5/5'
    paragraphs = ["Mr.Bean of the U.S.Army… is fun.", 'I said "no."', "Then left!", '"Why" not', "3.5/5"]
    assert prose.split_review_paragraphs(review) == paragraphs


def test_interleave_documents_weights_by_length():
    long, short = [["A" * 30], ["B" * 5, "C" * 5]], [["a"], ["b"], ["c"], ["d"]]
    assert "".join(document[0][0] for document in prose.interleave_documents(long, short, [])) == "AabcBd"


@pytest.mark.parametrize("seed", range(5))
def test_split_by_group_assigns_split_of_first_connected_row(seed):
    generator = random.Random(seed)
    rows = [f"{generator.randrange(150)} {generator.randrange(150)}" for _ in range(70)]
    splits = split_by_group(rows, str.split, get_name=str, modulus=3)
    assert sorted(row for part in splits.values() for row in part) == sorted(rows)
    for split, part in splits.items():
        for row in part:
            keys = set(row.split())
            while (
                expanded_keys := {key for other in rows if keys & {*other.split()} for key in other.split()}
            ) != keys:
                keys = expanded_keys
            assert split == assign_split(next(other for other in rows if keys & {*other.split()}), 3)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("ptb", [42_068, 3370, 3761]),
        ("wikitext2", [36_718, 3760, 4358]),
        ("tang_poems", [46_849, 2086, 2087]),
        ("tatoeba", [26_232, 1415, 1508]),
        ("english_prose", [41_432, 3600, 3988]),
        ("wikipedia_sentences", [44_249, 2494, 2538]),
    ],
)
def test_text_corpora_have_expected_line_counts(corpora, name, sizes):
    assert [len(list(read_lines(*part.paths))) for part in open_splits(name).values()] == sizes


def test_broad_twitter_has_expected_sizes_and_tags(corpora):
    splits = [list(read_tagged_texts(part, TaggedTextSettings())) for part in open_splits("broad_twitter").values()]
    assert [*map(len, splits)] == [6338, 1001, 2001]
    assert {tag[2:] for rows in splits for row in rows for tag in row.tags} == {"", "LOC", "ORG", "PER"}


@pytest.mark.parametrize(
    ("directory", "measure", "sizes"),
    [
        ("ptb", str.split, [887_521, 70_390, 78_669]),
        ("wikitext2", str.split, [2_051_910, 213_886, 241_211]),
        ("imdb_unlabelled", str.split, [1_730_412]),
        ("tang_poems", "{}\n".format, [2_848_707, 129_713, 125_965]),
        # The first two splits end mid-line; the count includes a final newline for each.
        ("tiny_shakespeare", "{}\n".format, [1_003_854 + 1, 55_769 + 1, 55_771]),
    ],
)
def test_text_corpora_keep_every_word_and_character(corpora, directory, measure, sizes):
    parts = open_splits(corpora / directory).values()
    assert [sum(len(measure(text)) for _, text in read_texts(part, TextSettings())) for part in parts] == sizes


@pytest.mark.parametrize(
    ("directory", "language", "sizes"),
    [("multi30k", "de", [29_000, 1014, 1000]), ("tatoeba_cmn_eng", "zh", [26_232, 1415, 1508])],
)
def test_translation_corpora_have_expected_sizes(corpora, directory, language, sizes):
    settings = PairSettings(source_language=language, target_language="en")
    assert [len(list(read_pairs(part, settings))) for part in open_splits(corpora / directory).values()] == sizes


@pytest.mark.parametrize(("stem", "size"), [("test2017", 1000), ("test_mscoco", 461)])
def test_multi30k_extra_test_sets_have_expected_sizes(corpora, stem, size):
    (part,) = open_splits(expand_parallel_files(corpora / "multi30k" / f"{stem}.de.gz")).values()
    assert len(list(read_pairs(part, PairSettings(source_language="de")))) == size


def test_sst_trees_have_expected_sizes(corpora):
    parts = open_splits(corpora / "sst").values()
    roots = [[tree.nodes[-1].label for tree in read_trees(part, TreebankSettings())] for part in parts]
    assert [(len(split), len(split) - split.count("2")) for split in roots] == [(8544, 6920), (1101, 872), (2210, 1821)]


@pytest.mark.parametrize(
    ("directory", "shape"),
    [("etth1", (17_420, 7)), ("daily_min_temperatures", (3652, 1)), ("monthly_sunspots", (2820, 1))],
)
def test_series_corpora_have_expected_shapes(corpora, directory, shape):
    table = read_numeric_table(open_splits(corpora / directory)["train"], settings := SeriesSettings())
    assert read_series(table, settings).values.shape == shape


def test_text_splits_are_reproduced_from_their_rows(corpora, request, monkeypatch):
    poems, pairs = read_split_lines("tang_poems"), read_split_lines("tatoeba", ".tsv")
    reviews = read_corpus_lines(corpora / "imdb_unlabelled", "train.txt")

    github = request.getfixturevalue("github")
    mock_opencc(monkeypatch, str)
    serve_poems(github, [[poem] for split in SPLITS for poem in poems[split]])
    github("tatoeba", "data/cmn.txt").write_bytes("".join(map(join_lines, pairs.values())).encode())
    serve_reviews(github, sorted([*reviews, "Not in the sample."]))
    assert (read_split_lines("tang_poems"), read_split_lines("tatoeba", ".tsv")) == (poems, pairs)
    assert read_corpus_lines(catalogue.locate("imdb_unlabelled"), "train.txt") == reviews


def read_split_utterances(name):
    return {split: list(part.iter_utterances()) for split, part in open_speech_splits(name, SpeechSettings()).items()}


def read_split_transcripts(name):
    return {
        split: [(row.transcript, row.speaker) for row in rows] for split, rows in read_split_utterances(name).items()
    }


@pytest.mark.parametrize(
    ("name", "sizes", "speakers"),
    [
        ("an4", [859, 89, 130], [67, 7, 10]),
        ("speech_commands", [4113, 342, 469], [386, 28, 60]),
        ("fsdd", [2400, 300, 300], [6, 6, 6]),
        ("librispeech", [1519, 240, 240], [28, 20, 20]),
    ],
)
def test_speech_corpora_have_expected_sizes_and_speakers(corpora, name, sizes, speakers):
    splits = read_split_utterances(name)
    assert [len(rows) for rows in splits.values()] == sizes
    assert [len({row.speaker for row in rows}) for rows in splits.values()] == speakers
    assert all(len(read_audio(row.audio)) > 1600 for row in splits["train"][:: sizes[0] // 3])
    if name == "librispeech":
        moved = {f"validation/{row.speaker}" for row in splits["validation"]}
        assert {*catalogue.CORPORA[name].source.moves.values()} == {*moved, "test"}


@pytest.mark.parametrize("name", ["an4", "speech_commands", "fsdd"])
def test_speech_splits_are_reproduced_from_their_clips(corpora, request, name):
    expected, splits = read_split_transcripts(name), read_split_utterances(name)
    with zipfile.ZipFile(request.getfixturevalue("github")(name), "w") as archive:
        transcriptions = {"train": "", "test": ""}
        for split, rows in splits.items():
            for row in rows:
                stem = row.audio["path"].removesuffix(".opus")
                archive_paths = {
                    "an4": f"wav/clstk/{row.speaker}/{stem}",
                    "fsdd": f"recordings/{stem}",
                    "speech_commands": f"recipe/audio/{stem.replace('_', '/', 1)}",
                }
                archive.writestr(f"top/{archive_paths[name]}.wav", stem)
                line = f"{row.transcript.upper()} " if split == "test" else f"<s> {row.transcript.upper()} </s> "
                transcriptions["test" if split == "test" else "train"] += f"{line}({stem})\n"
        for split, text in transcriptions.items() if name == "an4" else ():
            archive.writestr(f"top/etc/an4_{split}.transcription", text)
    assert {split: sorted(rows) for split, rows in read_split_transcripts(name).items()} == {
        s: sorted(r) for s, r in expected.items()
    }
    assert all(
        row.audio["bytes"].decode().endswith(row.audio["path"][:-4])
        for row in read_split_utterances(name)["validation"]
    )


@pytest.mark.parametrize("name", ["an4", "fsdd"])
def test_locate_rejects_repository_without_recordings(github, name):
    with zipfile.ZipFile(github(name), "w") as archive:
        archive.writestr("top/README.md", "")
    with pytest.raises(RnnhubError, match=f"The download of {name} .*RNNHUB_DATA_DIR"):
        catalogue.locate(name)


def serve_archive(server_directory, resource, name, speakers):
    (path := server_directory / resource / f"{name}.tar.gz").parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        for speaker in speakers:
            for file, content in {".trans.txt": f"{speaker}-1-0 {name}", "-0.flac": "sound"}.items():
                member = tarfile.TarInfo(f"LibriSpeech/{name}/{speaker}/1/{speaker}-1{file}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content.encode()))
    for corpus in ("librispeech", "librispeech_960"):
        DOWNLOAD_CHECKSUMS.setdefault(corpus, {})[path.name] = f"sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}"
    return path


@pytest.mark.usefixtures("no_checksums")
def test_librispeech_is_extracted_only_from_complete_archives(github, tmp_path):
    names = ["train-clean-100", "train-clean-360", "train-other-500", "dev-clean", "test-clean"]
    last = [serve_archive(tmp_path / "served", "12", name, [n]) for n, name in enumerate(names)][-1]
    original = last.read_bytes()
    for byte_count in (100, -4):
        last.write_bytes(original[:byte_count])
        with pytest.raises(RnnhubError, match=r"Cannot download librispeech_960 from https://www.openslr.org/12/"):
            catalogue.locate("librispeech_960")
    last.write_bytes(original)
    rows = [(name, str(n)) for n, name in enumerate(names)]
    assert read_split_transcripts("librispeech_960") == {"train": rows[:3], "validation": [rows[3]], "test": [rows[4]]}


@pytest.mark.usefixtures("no_checksums")
def test_small_librispeech_splits_dev_clean_by_speaker(github, tmp_path):
    speaker_ids = [old.partition("/")[2] for old in catalogue.CORPORA["librispeech"].source.moves if "/" in old]
    serve_archive(tmp_path / "served", "31", "train-clean-5", [19])
    serve_archive(tmp_path / "served", "12", "dev-clean", [*speaker_ids, 251])
    speakers = {
        split: [speaker for _, speaker in rows] for split, rows in read_split_transcripts("librispeech").items()
    }
    assert speakers == {"train": ["19"], "validation": sorted(speaker_ids), "test": ["251"]}


def test_chinese_splits_are_reproduced_from_their_sources(corpora, request):
    expected = {name: read_labeled_splits(name) for name in ("chnsenticorp_hotel", "waimai_10k")}
    assert [len(rows) for splits in expected.values() for rows in splits.values()] == [6204, 761, 800, 9562, 1215, 1210]
    assert sum(label == "positive" for _, label in expected["waimai_10k"]["test"]) == 382
    tagged = read_split_lines("msra_ner", ".conll")
    train, validation, test = (join_lines(split).strip().split("\n\n") for split in tagged.values())
    blocks = [train[900 * n : 900 * (n + 1)] + validation[100 * n : 100 * (n + 1)] for n in range(51)]

    github = request.getfixturevalue("github")
    with zipfile.ZipFile(github("msra_ner", "datasets/dh_msra/dh_msra.zip"), "w") as archive:
        archive.writestr("dh_msra.txt", "\n\n".join(segment for block in [*blocks, test] for segment in block))
    for name in expected:
        rows = [row for split in SPLITS for row in read_corpus_lines(corpora / name, f"{split}.csv")[1:]]
        path = github(name, catalogue.CORPORA[name].source.files["reviews.csv"])
        path.write_text(join_lines(["label,review", *rows, "0,"]), "utf-8")
    assert read_split_lines("msra_ner", ".conll") == tagged
    assert {name: read_labeled_splits(name) for name in expected} == expected
    assert read_labeled_splits("chinese_reviews")["test"] == [
        row for splits in expected.values() for row in splits["test"]
    ]
