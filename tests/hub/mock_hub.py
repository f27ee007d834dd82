"""A loopback mock of the Hugging Face Hub, and a process whose real client uses only that endpoint."""

import base64
import contextlib
import dataclasses
import hashlib
import http.server
import json
import multiprocessing
import os
import re
import threading
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import huggingface_hub
import pytest

from tests.hub.card_rules import find_metadata_errors

TOKEN, OWNERS = "dummy-token", ("me", "acme")  # the valid token, and its writable namespaces


@dataclasses.dataclass
class Repo:
    private: bool
    gated: bool = False
    commits: dict = dataclasses.field(default_factory=dict)  # commit hash -> files
    refs: dict = dataclasses.field(default_factory=dict)
    messages: list = dataclasses.field(default_factory=list)

    @property
    def files(self):
        return self.commits[self.refs["main"]]

    def create_commit(self, files, message=""):
        self.refs["main"] = hashlib.sha1(repr((len(self.commits), files)).encode()).hexdigest()
        self.commits[self.refs["main"]] = files
        self.messages.append(message)
        return self.refs["main"]


class HTTPError(Exception):
    """An error response; `args` is (HTTP status, Hub error code)."""


def compute_blob_id(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


class HubRequestHandler(http.server.BaseHTTPRequestHandler):
    def handle_request(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requested_paths.append(self.path)
        routes = {
            "/api/repos/create": self.create_repo,
            "/api/validate-yaml": self.validate_card,
            "/api/models/([^/]+/[^/]+)": self.get_model_info,
            "/api/models/(.+)/revision/main": self.get_model_info,
            "/api/models/(.+)/preupload/main": self.get_upload_modes,
            "/api/models/(.+)/commit/main": self.create_commit,
            "/(.+)/resolve/(.+)/(.+)": self.resolve_file,
        }
        try:
            for pattern, route in routes.items():
                if match := re.fullmatch(pattern, self.path):
                    return self.send_content(*route(*match.groups()))
            raise HTTPError(404, "NotFound")
        except HTTPError as http_error:
            status, code = http_error.args
            return self.send_content(status, {"error": code}, {"X-Error-Code": code})

    do_GET = do_HEAD = do_POST = handle_request

    def send_content(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *args):
        pass

    @property
    def is_authenticated(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def get_readable_repo(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and not self.is_authenticated):
            raise HTTPError(404 if self.is_authenticated else 401, "RepoNotFound")
        return repo

    def check_writable(self, name):
        if not self.is_authenticated:
            raise HTTPError(401, "Invalid username or password.")
        if name.partition("/")[0] not in OWNERS:
            raise HTTPError(403, "You have no right to write there.")

    def create_repo(self):
        request = json.loads(self.body)
        self.check_writable(name := f"{request['organization']}/{request['name']}")
        if not (exists := name in self.server.repos):
            self.server.add_repo(name, {".gitattributes": b"*"}, private=request.get("visibility") == "private")
        return 409 if exists else 200, {"url": f"{self.server.url}/{name}"}

    def validate_card(self):
        errors = find_metadata_errors(json.loads(self.body)["content"])
        return 400 if errors else 200, {"errors": [{"message": error} for error in errors]}

    def get_model_info(self, name):
        repo = self.get_readable_repo(name)
        siblings = [{"rfilename": file} for file in repo.files]
        return 200, {"id": name, "private": repo.private, "sha": repo.refs["main"], "siblings": siblings}

    def get_upload_modes(self, name):
        self.check_writable(name)
        blob_ids = {path: compute_blob_id(content) for path, content in self.get_readable_repo(name).files.items()}
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = [{"path": p, "uploadMode": "regular", "shouldIgnore": False, "oid": blob_ids.get(p)} for p in paths]
        return 200, {"files": modes}

    def create_commit(self, name):
        self.check_writable(name)
        repo, (header, *changes) = self.get_readable_repo(name), map(json.loads, self.body.splitlines())
        if header["value"].get("parentCommit", repo.refs["main"]) != repo.refs["main"]:
            raise HTTPError(412, "A commit has happened since.")
        files = dict(repo.files)
        for change in changes:
            if change["key"] == "file":
                files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
            elif files.pop(change["value"]["path"], None) is None:
                raise HTTPError(404, "EntryNotFound")
        if errors := find_metadata_errors(files.get("README.md", b"").decode()):
            raise HTTPError(400, ascii(errors))
        commit = repo.create_commit(files, header["value"]["summary"])
        return 200, {"commitUrl": f"{self.server.url}/{name}/commit/{commit}", "commitOid": commit}

    def resolve_file(self, name, revision, file):
        if (repo := self.get_readable_repo(name)).gated:
            raise HTTPError(403, "GatedRepo")
        if (commit := repo.refs.get(revision, revision)) not in repo.commits:
            raise HTTPError(404, "RevisionNotFound")
        if (content := repo.commits[commit].get(file)) is None:
            raise HTTPError(404, "EntryNotFound")
        return 200, content, {"X-Repo-Commit": commit, "ETag": f'"{compute_blob_id(content)}"'}


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), HubRequestHandler)
        self.url, self.repos, self.requested_paths = f"http://127.0.0.1:{self.server_port}", {}, []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def add_repo(self, name, files, private=False, gated=False):
        self.repos[name] = Repo(private, gated)
        self.repos[name].create_commit(files)
        return self.repos[name]

    def stop(self):
        self.shutdown()
        self.server_close()

    def make_environment(self, home):
        """Return environment variables for a new process: the client reads most of them once, at import."""
        return {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))} | {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "no_proxy": "127.0.0.1",
        }


@pytest.fixture(scope="module")
def hub():
    yield (hub := Hub())
    hub.stop()


@pytest.fixture(scope="module")
def client_process(hub, tmp_path_factory):
    """A worker process shared by a module's tests, since importing Lightning takes seconds."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, hub.make_environment(tmp_path_factory.mktemp("hf")), clear=True):
            process.submit(int).result(120)
        yield process


@pytest.fixture
def client(hub, client_process, tmp_path):
    """A callable that runs a function in `client_process`, in `tmp_path`. The Hub starts empty."""
    hub.repos.clear()
    hub.requested_paths.clear()

    def call_function(function, *arguments, token=TOKEN):
        return client_process.submit(_call_in_directory, hub.url, token, tmp_path, function, *arguments).result(120)

    return call_function


def _call_in_directory(url, token, directory, function, *arguments):
    assert huggingface_hub.HfApi().endpoint == url
    with contextlib.chdir(directory), mock.patch.dict(os.environ, HF_TOKEN=token):
        return function(*arguments)
