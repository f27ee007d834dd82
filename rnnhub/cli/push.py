"""`rnnhub push` and `rnnhub push-bundled`."""

from typing import Annotated

import typer


def push(
    model: Annotated[str, typer.Argument(metavar="DIR", help="A model directory, or a bundled name.")],
    repo: Annotated[str, typer.Argument(help="owner/name on the Hugging Face Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Make the repository public.")] = False,
    message: Annotated[str | None, typer.Option(help="The commit message.")] = None,
) -> None:
    """Upload a model to the Hugging Face Hub, as a private repository by default."""
    from rnnhub.workflows import push as workflow

    print(workflow.push(model, repo, private=not public, commit_message=message))


def push_bundled(
    owner: Annotated[str, typer.Argument(help="An organization or a user on the Hugging Face Hub.")],
    public: Annotated[bool, typer.Option("--public", help="Make models with openly licensed data public.")] = False,
    any_terms: Annotated[
        bool, typer.Option("--any-terms", help="With --public, also make the other models public.")
    ] = False,
) -> None:
    """Upload every bundled model, each to OWNER/<its name>."""
    from rnnhub.workflows import push as workflow

    print(*workflow.push_bundled(owner, private=not public, any_terms=any_terms), sep="\n")
