"""Downloads from the Hugging Face Hub, and translation of its client's errors into `RnnhubError`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rnnhub.data.formats.files import summarize_error
from rnnhub.hub.manifest import CONFIG_NAME
from rnnhub.utils.errors import RnnhubError

LOGIN_HINT = "run `hf auth login`, or set HF_TOKEN"


def download_file(hub_id: str, name: str, force: bool = False) -> Path:
    """Return the local path of a file of "owner/repo[@revision]". Offline, it comes from huggingface_hub's cache."""
    import huggingface_hub
    from huggingface_hub import errors

    repo, _, revision = hub_id.partition("@")
    with translate_hub_errors(f"Cannot download {hub_id}"):
        try:
            return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision or None, force_download=force))
        except errors.GatedRepoError:
            message = f"{repo} is gated. Ask for access on its page on the Hugging Face Hub, and {LOGIN_HINT}."
        except errors.RepositoryNotFoundError:  # also raised for a private repository
            hint = " that your login may read." if huggingface_hub.get_token() else f". If it is private, {LOGIN_HINT}."
            message = f"{repo!r} is neither a directory nor a repository on the Hugging Face Hub{hint}"
        except errors.RevisionNotFoundError:
            message = f"{repo} has no branch, tag or commit {revision!r}."
        except errors.RemoteEntryNotFoundError:
            message = f"{hub_id}{' is not an rnnhub model: it' if name == CONFIG_NAME else ''} has no {name}."
        except errors.LocalEntryNotFoundError as error:
            reason = _describe_error(error.__cause__ or error)
            message = f"{hub_id!r} is neither a directory nor in the cache, and does not download: {reason}."
    raise RnnhubError(message)


@contextlib.contextmanager
def translate_hub_errors(prefix: str) -> Iterator[None]:
    """Convert any exception in the block into a one-line `RnnhubError` that starts with `prefix`."""
    try:
        yield
    except RnnhubError:
        raise
    except Exception as error:  # huggingface_hub and its HTTP client share no exception base class
        raise RnnhubError(f"{prefix}: {_describe_error(error)}.") from None


def _describe_error(error: BaseException) -> str:
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx

    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, httpx.TransportError):
        return f"the Hugging Face Hub is unreachable ({summarize_error(error)})"
    if not isinstance(error, errors.HfHubHTTPError):
        return _collapse_whitespace(error)
    if (status := error.response.status_code) == 401:
        return f"the Hugging Face Hub does not accept your login; {LOGIN_HINT}"
    message = _collapse_whitespace(error.server_message or error.response.reason_phrase)
    return f"the Hugging Face Hub returned status {status}, {message}"


def _collapse_whitespace(message: object) -> str:
    """Join all lines, since the Hub lists a card's validation errors after the first one."""
    return f"{' '.join(str(message).split()):.400}".rstrip(".")
