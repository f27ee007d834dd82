"""Uploading of models to the Hugging Face Hub."""

import logging

from rnnhub.hub.licenses import is_open_license
from rnnhub.hub.resolve import ModelName
from rnnhub.hub.upload import check_destination, upload_directory
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import is_hub_id
from rnnhub.workflows.load import from_pretrained, list_models, resolve_task_and_directory

logger = logging.getLogger(__name__)


def push(model: ModelName, repo: str, *, private: bool = True, commit_message: str | None = None) -> str:
    """Upload a model's files, and no other file in its directory.

    Args:
        model: a model directory or a bundled model's name.
        repo: "owner/repo".
        private: the visibility of a new repository, which an existing one must already have.
        commit_message: replaces the default message.

    Returns:
        "owner/repo@commit", which identifies this revision.
    """
    check_destination(repo)
    if isinstance(model, str) and is_hub_id(model):
        raise RnnhubError(f"No such model directory: {model}")
    directory = resolve_task_and_directory(model)[1]
    from_pretrained(directory)  # a corrupt model must not replace a valid one
    return upload_directory(directory, repo, private, commit_message)


def push_bundled(owner: str, *, private: bool = True, any_terms: bool = False) -> list[str]:
    """Upload every bundled model to "owner/<its name>".

    Args:
        owner: a Hub user or organization.
        private: if False, the models whose data has an open license are public.
        any_terms: with `private=False`, so are those whose data has restrictive terms, or states none.

    Returns:
        "owner/repo@commit" for each model.
    """
    if any_terms and private is not False:
        raise RnnhubError("--any-terms applies only with --public (private=False in Python).")
    entries, revisions = list_models(), []
    check_destination(f"{owner}/{entries[0].name}")
    for entry in entries:
        is_restricted = not (any_terms or is_open_license(entry.about.license))
        if is_restricted and private is False:
            logger.info("The data of %s has no open licence, so without --any-terms it stays private.", entry.name)
        revisions.append(push(entry.name, f"{owner}/{entry.name}", private=is_restricted or private))
    return revisions
