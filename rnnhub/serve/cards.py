"""Model cards as element trees. A card is untrusted, so it is never rendered as HTML."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from rnnhub.hub.manifest import CARD_NAME, CONFIG_NAME
from rnnhub.hub.resolve import ModelName, download_file
from rnnhub.utils.errors import RnnhubError
from rnnhub.utils.paths import is_hub_id

MAX_BYTES = 50_000
MAX_DEPTH = 40
_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")


def read_card(model: ModelName, directory: Path) -> str:
    """Return the card's Markdown without its metadata, or an empty string if there is no card."""
    card = directory / CARD_NAME
    if isinstance(model, str) and is_hub_id(model) and not card.exists():
        with contextlib.suppress(RnnhubError):
            download_file(f"{model.partition('@')[0]}@{directory.name}", CARD_NAME)
    # A symbolic link could expose any local file. In the Hub's cache, a model's links all point into one directory.
    if not card.is_file() or card.resolve().parent != (directory / CONFIG_NAME).resolve().parent:
        return ""
    with card.open("rb") as file:
        text = file.read(MAX_BYTES).decode("utf-8-sig", errors="replace")
    return re.sub(r"\A---\r?\n.*?\n---\r?\n", "", text, flags=re.DOTALL)


@functools.cache
def parse_card(markdown: str) -> list[Any]:
    """Return strings and {"tag", "children"} elements. HTTP(S) links add "href"; images become their alt text."""
    return _build_elements(_MARKDOWN.parse(markdown))


def _build_elements(tokens: list[Token]) -> list[Any]:
    stack: list[list[Any]] = [[]]  # the children of each element that is still open
    for token in tokens:
        siblings = stack[-1]
        if token.nesting == -1:
            stack.pop()
        elif token.nesting == 1:
            href = str(token.attrs.get("href", ""))
            link = {"href": href} if re.match("https?://", href) else {}
            if token.hidden or (token.tag == "a" and not link) or len(stack) > MAX_DEPTH:
                stack.append(siblings)
            else:
                stack.append([])
                siblings.append({"tag": token.tag, "children": stack[-1], **link})
        elif token.type == "inline":
            siblings += _build_elements(token.children or [])
        elif token.type == "softbreak":
            siblings.append(" ")
        elif token.type in ("text", "image"):
            siblings.append(token.content)
        else:
            siblings.append({"tag": "pre" if token.block and token.content else token.tag, "children": [token.content]})
    return stack[0]
