"""The `rnnhub` command. Each command imports its workflow only when it runs, to keep startup fast."""

import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

import typer

from rnnhub.cli import evaluate, export, inspect, models, predict, push, serve, train
from rnnhub.utils.errors import RnnhubError

app = typer.Typer(help="Small, fast recurrent networks.", add_completion=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "list": models.list_models,
    "info": models.show_info,
    "recipes": train.show_recipes,
    "predict": predict.predict,
    "train": train.train,
    "finetune": train.finetune,
    "distill": train.distill,
    "evaluate": evaluate.evaluate,
    "prepare": train.prepare,
    "export": export.export,
    "push": push.push,
    "serve": serve.serve,
    "push-bundled": push.push_bundled,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_command)
app.add_typer(inspect.app, name="inspect")


def main() -> NoReturn:
    """Run the command. Results go to standard output in UTF-8, and messages and one-line errors to standard error."""
    sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # type: ignore[union-attr]
    logger = logging.getLogger("rnnhub")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    try:
        status = typer.main.get_command(app).main(sys.argv[1:] or ["--help"], "rnnhub", standalone_mode=False)
        sys.stdout.flush()
    except RnnhubError as error:
        _exit_with_error(str(error), error.exit_code)
    except typer.TyperException as error:
        _exit_with_error(error.format_message(), error.exit_code)
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 1
    except OSError as error:
        _exit_with_error(f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}.", 1)
    sys.exit(status)


def _exit_with_error(message: str, status: int) -> NoReturn:
    sys.stderr.write(f"rnnhub: {' '.join(message.splitlines())}\n")  # one write, since several ranks may share stderr
    sys.exit(status)
