"""Retries and checksums, against a loopback server with scripted responses."""

import gzip
import hashlib
import http.server
import io
import tarfile
import threading
import zipfile

import pytest

from rnnhub import RnnhubError
from rnnhub.data.corpora import CORPORA, downloading, locate
from rnnhub.data.corpora.checksums import CONTENT_CHECKSUMS, DOWNLOAD_CHECKSUMS
from rnnhub.data.corpora.splitting import SPLITS

TABLE = b"Month,Sunspots\n1749-01,58\n"


class ScriptedHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        status, body, *content_length = self.server.responses.pop(0)
        self.send_response(status)
        self.send_header("Content-Length", content_length[0] if content_length else len(body))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Each of `responses` is (status, body), or (status, body, Content-Length) for a truncated transfer."""
    with http.server.HTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.responses, server.requested_paths = [], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in ("GITHUB_FILES", "GITHUB_ARCHIVES", "OPENSLR"):
            monkeypatch.setattr(downloading, name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("RNNHUB_DATA_DIR", str(tmp_path))
        yield server
        server.shutdown()


def compute_sha256(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def make_zip(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def make_tar(name):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    return buffer.getvalue()


def list_cached_files(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.suffix != ".lock"]


@pytest.mark.parametrize("failure", [(503, b""), (200, TABLE[:5], len(TABLE)), (200, b"<html>Sign in</html>")])
def test_download_retries_after_failure(server, monkeypatch, failure):
    monkeypatch.setitem(DOWNLOAD_CHECKSUMS, "monthly_sunspots", {"monthly-sunspots.csv": compute_sha256(TABLE)})
    server.responses += [failure, failure, (200, TABLE)]
    assert (locate("monthly_sunspots") / "monthly-sunspots.csv").read_bytes() == TABLE


@pytest.mark.parametrize(("name", "algorithm"), [("monthly_sunspots", "SHA256"), ("librispeech", "MD5")])
def test_download_rejects_wrong_checksum(server, tmp_path, name, algorithm):
    server.responses += [(200, make_tar("../../../../escaped"))] * 3
    with pytest.raises(RnnhubError, match=rf"Cannot download {name} .*{algorithm} .*does not match.*RNNHUB_DATA_DIR"):
        locate(name)
    assert (server.responses, list_cached_files(tmp_path), list(tmp_path.rglob("escaped"))) == ([], [], [])


@pytest.mark.parametrize(
    ("name", "bodies"),
    [
        ("sst2", [make_zip({f"trees/{split}.txt": "(2 Other)\n" for split in ("train", "dev", "test")})]),
        ("multi30k", [gzip.compress(b"Other\n")] * 6),
        ("multi30k", [b"not gzip"] * 6),
        ("tatoeba", ["Hi.\t嗨。\tcredit\n".encode()]),
    ],
    ids=["extracted", "compressed", "unreadable", "prepared"],
)
def test_locate_rejects_wrong_contents_and_caches_nothing(server, tmp_path, name, bodies):
    server.responses += [(200, body) for body in bodies]
    with pytest.raises(RnnhubError, match=rf"of {name}, from https.* has the checksum .*; expected [0-9a-f]{{64}}"):
        locate(name)
    assert list_cached_files(tmp_path) == []


def test_derived_corpus_rejects_other_source_and_keeps_it(server, tmp_path):
    (source := tmp_path / "wikitext2").mkdir()
    for split in SPLITS:
        (source / f"{split}.txt").write_text(" Another text . \n")
    with pytest.raises(RnnhubError, match="of wikipedia_sentences, from wikitext2, has the checksum"):
        locate("wikipedia_sentences")
    assert len(list(source.iterdir())) == 3


def test_repository_archive_rejects_wrong_crc(server, tmp_path):
    archive = make_zip({"top/recipe/audio/go/0a1b2c3d_nohash_0.wav": "original"})
    server.responses.append((200, archive.replace(b"original", b"modified")))
    with pytest.raises(RnnhubError, match="Cannot download speech_commands .*CRC-32"):
        locate("speech_commands")
    assert list_cached_files(tmp_path) == []


def test_openslr_extraction_needs_no_tar_filter(server, monkeypatch):
    extract_all = tarfile.TarFile.extractall

    def extract_without_filter(archive, path, filter=None):  # a newer shutil passes None itself
        assert filter is None, "the parameter needs Python 3.11.4"
        extract_all(archive, path)

    monkeypatch.setattr(tarfile.TarFile, "extractall", extract_without_filter)
    archive, names = make_tar("LibriSpeech/README.TXT"), DOWNLOAD_CHECKSUMS["librispeech_960"]
    monkeypatch.setitem(DOWNLOAD_CHECKSUMS, "librispeech_960", dict.fromkeys(names, compute_sha256(archive)))
    server.responses += [(200, archive)] * len(names)
    assert [path.name for path in locate("librispeech_960").glob("[!.]*/*")] == ["README.TXT"]


def test_checksums_cover_every_corpus():
    uncovered_names = set()
    for corpus in CORPORA.values():
        if checksums := DOWNLOAD_CHECKSUMS.get(corpus.directory_name):
            files = getattr(corpus.source, "files", None) or [path.partition("/")[2] for path in corpus.source.archives]
            assert checksums.keys() == set(files)
        elif corpus.directory_name not in CONTENT_CHECKSUMS:
            uncovered_names.add(corpus.name)
    assert uncovered_names == {"speech_commands"}  # the reference copy lacks 76 of its clips


@pytest.mark.parametrize("name", sorted({*DOWNLOAD_CHECKSUMS, "multi30k"} - {"librispeech", "librispeech_960"}))
def test_real_files_pass_verification(corpora, server, name):
    for file in CORPORA[name].source.files:
        stems = [f"{split}.txt" for split in SPLITS] if name == "tiny_shakespeare" else [file.removesuffix(".gz")]
        content = b"".join(gzip.decompress((corpora / name / f"{stem}.gz").read_bytes()) for stem in stems)
        server.responses.append((200, gzip.compress(content, 1) if file.endswith(".gz") else content))
    locate(name)
    source = CORPORA[name].source
    assert server.requested_paths == [f"/{source.repository}/{source.commit}/{path}" for path in source.files.values()]
