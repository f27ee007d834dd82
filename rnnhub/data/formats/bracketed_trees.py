"""Bracketed trees in the Penn Treebank's format: `(3 (2 Big) (3 fun))`."""

import itertools
import re
from typing import NamedTuple

from rnnhub.text.sentences import CJK_CHARACTER
from rnnhub.utils.errors import RnnhubError

MAX_CHARACTERS, MAX_WORDS, MAX_DEPTH = 250_000, 5_000, 1_000
NO_LABEL = "_"  # equivalent to an omitted label

_TOKEN = re.compile(r"[()]|[^()\s]+", re.ASCII)  # a no-break space belongs to its word
_LABEL_WITHOUT_WORD = re.compile(r"\([^()\s]++\s++\)", re.ASCII)  # a label followed only by whitespace
_NESTED_OPENING = re.compile(r"\s*+\(\s*+[^()\s]*+\s*+\(", re.ASCII)
_LABELED_LEAF = re.compile(r"\(\s*+[^()\s]++\s++[^()\s]++\s*+\)", re.ASCII)

_OPENERS = {"-LRB-": "(", "-LSB-": "[", "-LCB-": "{", "``": '"', "`": "'", "$": "$", "#": "#"}
_CLOSERS = {"-RRB-": ")", "-RSB-": "]", "-RCB-": "}", "''": '"'}
_UNESCAPED = _OPENERS | _CLOSERS | {"\\/": "/", "\\*": "*", "\xa0": " "}
_ESCAPE = re.compile(r"-[LR][RSC]B-|\\[/*]|\xa0|^(?:``?|'')$", re.IGNORECASE | re.ASCII)  # as in the word :-RRB-
_ESCAPES = str.maketrans({"(": "-LRB-", ")": "-RRB-", " ": "\xa0"})
_NO_SPACE_BEFORE = re.compile(r"n't|'(s|re|ve|ll|d|m)?|[.,;:!?%]+", re.IGNORECASE)


class Node(NamedTuple):
    label: str  # empty for an unlabeled node
    start: int  # the node covers words[start:end]
    end: int
    children: tuple[int, ...]  # indices into Tree.nodes; empty for a leaf


class Tree(NamedTuple):
    """A flat tree, so that no depth can overflow the stack. Children precede their parent, and the root is last."""

    words: list[str]
    nodes: list[Node]


class DetokenizedText(NamedTuple):
    """A sentence as natural text, with the character offsets of its treebank words."""

    text: str
    offsets: list[tuple[int, int]]

    @property
    def words(self) -> list[str]:
        return [self.text[start:end] for start, end in self.offsets]

    def get_offsets(self, node: Node) -> tuple[int, int]:
        return self.offsets[node.start][0], self.offsets[node.end - 1][1]


def compute_parent_indices(nodes: list[Node]) -> list[int]:
    """Return each node's parent index, which is -1 for the root."""
    parents = [-1] * len(nodes)
    for parent, node in enumerate(nodes):
        for child in node.children:
            parents[child] = parent
    return parents


def check_length(character_count: int, location: str) -> None:
    if character_count > MAX_CHARACTERS:
        raise RnnhubError(
            f"{location} is past the limit of {MAX_CHARACTERS:,} characters. Split it into shorter inputs."
        )


def parse_tree(text: str, location: str) -> Tree:
    """Parse the single tree in `text`. Each bracket contains an optional label, then a word or more brackets.

    An unlabeled pair of brackets around the whole tree, as in the Penn Treebank, is not a node.
    """
    check_length(len(text), location)
    tree = Tree([], [])
    stack: list[tuple[int, list[str], list[int]]] = []  # each open bracket's first word, tokens and children

    def make_syntax_error(reason: str) -> RnnhubError:
        return RnnhubError(f"{location} is not a bracketed tree: {reason}.")

    if match := _LABEL_WITHOUT_WORD.search(text):
        raise make_syntax_error(f"{match[0]!r:.40} has a label but no word")
    for token in _TOKEN.findall(text):
        if not stack and (token != "(" or tree.nodes):
            raise make_syntax_error(f"{token!r:.40} is outside the outermost brackets")
        if token == "(":
            stack.append((len(tree.words), [], []))
            if len(stack) > MAX_DEPTH:
                raise RnnhubError(f"{location} is past the limit of {MAX_DEPTH:,} brackets inside each other.")
        elif token != ")":
            if stack[-1][2]:
                raise make_syntax_error(f"{token!r:.40} has no brackets of its own")
            stack[-1][1].append(token)
        else:
            start, tokens, children = stack.pop()
            if len(tokens) not in ((0, 1) if children else (1, 2)):
                raise make_syntax_error("after its label, a bracket must contain either one word or more brackets")
            if not children:
                tree.words.append(tokens.pop())
            if len(tree.words) > MAX_WORDS:
                raise RnnhubError(f"{location} is past the limit of {MAX_WORDS:,} words in one tree.")
            if stack:
                stack[-1][2].append(len(tree.nodes))
            if stack or tokens or len(children) != 1:
                label = tokens[0] if tokens and tokens[0] != NO_LABEL else ""
                tree.nodes.append(Node(label, start, len(tree.words), tuple(children)))
    if stack or not tree.nodes:
        raise make_syntax_error("a bracket is never closed" if stack else "it is empty")
    return tree


def try_parse_tree(text: str, location: str) -> Tree | None:
    """Parse `text` as a tree, or return None if it is prose, which may also start with a bracket.

    A single word is never a tree, or "(not good)" would lose its "not" as a label. A malformed text raises if it starts
    like a tree and has two labeled words, or more than `MAX_DEPTH` brackets.
    """
    if not _NESTED_OPENING.match(text):
        return None
    try:
        tree = parse_tree(text, location)
    except RnnhubError:
        if len(list(itertools.islice(_LABELED_LEAF.finditer(text), 2))) == 2 or text.count("(") > MAX_DEPTH:
            raise
        return None
    return tree if len(tree.words) > 1 else None


def detokenize_words(words: list[str]) -> DetokenizedText:
    """Unescape Penn Treebank tokens, and join them with the spacing of natural text."""
    pieces, offsets, end = [], [], 0
    for index, word in enumerate(words):
        unescaped = _ESCAPE.sub(lambda escape: _UNESCAPED[escape[0].upper()], word)
        pieces.append(unescaped if not index or _is_joined(words[index - 1], word) else f" {unescaped}")
        end += len(pieces[-1])
        offsets.append((end - len(unescaped), end))
    return DetokenizedText("".join(pieces), offsets)


def _is_joined(previous_word: str, word: str) -> bool:
    if previous_word.upper() in _OPENERS or word.upper() in _CLOSERS:
        return True
    return bool(_NO_SPACE_BEFORE.fullmatch(word) or CJK_CHARACTER.search(previous_word[-1] + word[0]))


def escape_word(word: str) -> str:
    """Escape the brackets and spaces that a bracketed tree cannot contain in a word."""
    return word.translate(_ESCAPES)


def escape_label(label: str) -> str:
    """Escape a label like a word, but with underscores for whitespace, so that it is easy to type."""
    return escape_word("_".join(label.split()))
