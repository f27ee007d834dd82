"""Upload of a model directory to a repository on the Hugging Face Hub."""

import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import validate_repo_id

from rnnhub.hub.card_metadata import upgrade_metadata
from rnnhub.hub.download import LOGIN_HINT, download_file, translate_hub_errors
from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME, MODEL_FILE_NAMES, TOKENIZER_NAME, Manifest, read_model_file
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.temporary import create_temporary_directory

logger = logging.getLogger(__name__)

_INITIAL_FILES = {".gitattributes", CARD_NAME, "LICENSE"}  # the files that a repository may have before its first model
_PIPELINE_CALL = re.compile(
    r"""^(model = rnnhub\.pipeline\()(['"]).*\2(?=\)\r?$)""", re.MULTILINE
)  # in the card's example
_TOKEN = re.compile(r"hf_[A-Za-z0-9]{30,}")
_PATH_START = re.compile(r"(?<![\w.~-])(?:/[\w.-]+/|[A-Za-z]:[\\/]+)[\w.-]*\w")  # such as /home/ada or C:\Users


def check_destination(repo: str) -> None:
    """Validate `repo` and the presence of a token without network access, so that a push can fail early."""
    if not isinstance(repo, str) or not re.fullmatch(r"[^/@]+/[^/@]+", repo):
        raise RnnhubError(f"A repository is given as owner/name, such as me/my-ner; got {repo!r}.")
    with translate_hub_errors(f"Cannot push to {repo!r}"):
        validate_repo_id(repo)
        if not huggingface_hub.get_token():
            raise RnnhubError(f"Pushing needs a login to the Hugging Face Hub that may write: {LOGIN_HINT}.")


def save_and_upload(save: Callable[[Path], object], repo: str, private: bool, commit_message: str | None) -> str:
    """Call `save` with a temporary directory, and pass that to `upload_directory`."""
    check_destination(repo)
    with create_temporary_directory() as temporary_directory:
        save(directory := Path(temporary_directory, repo.partition("/")[2]))  # the card's title is the directory name
        return upload_directory(directory, repo, private, commit_message)


def upload_directory(directory: Path, repo: str, private: bool, commit_message: str | None) -> str:
    """Replace the model in a Hub repository in one commit, and create the repository if necessary.

    Args:
        directory: A model directory.
        repo: The repository id, as "owner/name".
        private: The repository's visibility. It must match that of an existing repository.
        commit_message: The commit message, or None for a default one.

    Returns:
        The pinned id, "owner/name@commit".
    """
    private = private is not False  # transformers' callers pass None for the default
    contents, api = _read_upload_contents(directory, repo), HfApi()
    with translate_hub_errors(f"Cannot push to {repo}"):
        url = api.create_repo(repo, private=private, exist_ok=True)
        repo_info = api.model_info(repo)
        remote_files = {file.rfilename for file in repo_info.siblings or ()}
        _check_visibility(repo, bool(repo_info.private), private)
        is_model = CONFIG_NAME in remote_files and _is_rnnhub_model(f"{repo}@{repo_info.sha}")
        if remote_files - _INITIAL_FILES and not is_model:
            raise RnnhubError(f"{repo} contains something other than an rnnhub model. Choose another repository.")
        additions = [CommitOperationAdd(name, content) for name, content in contents.items()]
        deletions = [CommitOperationDelete(name) for name in MODEL_FILE_NAMES if name in remote_files - contents.keys()]
        message = commit_message or "Upload the model with rnnhub"
        commit = api.create_commit(repo, [*additions, *deletions], commit_message=message, parent_commit=repo_info.sha)
    logger.info("The model is at %s (%s).", url, "private" if private else "public")
    return f"{repo}@{commit.oid}"


def _read_upload_contents(directory: Path, repo: str) -> dict[str, bytes]:
    """Read and validate only the model's own files, so that the upload consists of exactly the validated bytes."""
    contents, manifest = {}, Manifest.read(directory)
    for name in (CONFIG_NAME, *manifest.data_files, CARD_NAME):
        if (directory / name).is_symlink():
            raise RnnhubError(
                f"{directory / name} is a link, which may point outside the directory. Replace it with a copy."
            )
        contents[name] = read_model_file(directory, name)
    for name in contents.keys() & {CONFIG_NAME, TOKENIZER_NAME, CARD_NAME}:
        _check_text(name, contents[name])
    card = upgrade_metadata(contents[CARD_NAME].decode(), manifest.about)
    contents[CARD_NAME] = _PIPELINE_CALL.sub(lambda match: f'{match[1]}"{repo}"', card, count=1).encode()
    return contents


def _check_text(name: str, content: bytes) -> None:
    """Reject access tokens and local paths, which can come from labels, a recipe's `card` section or later edits."""
    try:
        text = content.decode()
    except UnicodeDecodeError:
        raise RnnhubError(f"The model's {name} is not in UTF-8.") from None
    if _TOKEN.search(text):
        raise RnnhubError(f"The model's {name} contains a Hugging Face token (hf_...). Remove it before pushing.")
    # A label such as /person/artist looks like a path, so only existing paths are rejected.
    for path in filter(os.path.exists, _PATH_START.findall(text)):
        raise RnnhubError(f"The model's {name} names a path of this machine, in {path}. Remove it before pushing.")


def _check_visibility(repo: str, is_private: bool, private: bool) -> None:
    """Reject a change of visibility: going private breaks users' code, and going public exposes the whole history."""
    if private and not is_private:
        raise RnnhubError(f"{repo} exists and is public. To publish there, add --public (private=False in Python).")
    if is_private and not private:
        raise RnnhubError(
            f"{repo} exists and is private. Push without --public, or first make it public, earlier commits included, "
            f"with `hf repos settings {repo} --public`."
        )


def _is_rnnhub_model(hub_id: str) -> bool:
    config = download_file(hub_id, CONFIG_NAME).read_bytes()
    try:
        Manifest.from_json(config, hub_id)
    except RnnhubError:
        return False
    return True
