"""Collections of distinct texts that need not fit in memory."""

import hashlib
import sqlite3
import weakref
from collections.abc import Iterable, Iterator

from rnnhub.data.loading.holdout import hash_text


class TextStore:
    """An ordered set of texts in a temporary SQLite database, which spills to disk beyond a few megabytes.

    Args:
        texts: of several duplicates, the first is stored. Empty texts are dropped.
        shuffle_seed: if None, the texts keep their order. Otherwise they are sorted by `hash_text`, so that the order
            depends only on the texts and any prefix is a uniform sample. That hash ignores case and whitespace.
    """

    def __init__(self, texts: Iterable[str], shuffle_seed: int | None = None) -> None:
        self._shuffle_seed, self._database = shuffle_seed, sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE TABLE texts (hash BLOB UNIQUE, text BLOB)")
        # Stored as bytes, because SQLite rejects lone surrogates in text.
        rows = ((self._hash_text(text), text.encode(errors="surrogatepass")) for text in texts if text)
        with self._database:
            self._count = self._database.executemany("INSERT OR IGNORE INTO texts VALUES (?, ?)", rows).rowcount

    def _hash_text(self, text: str) -> bytes:
        if self._shuffle_seed is None:
            return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()
        return hash_text(text, self._shuffle_seed).to_bytes(8, "big")  # big-endian bytes sort as the integers do

    def __len__(self) -> int:
        return self._count

    def __contains__(self, text: object) -> bool:
        query = "SELECT 1 FROM texts WHERE hash = ?"
        return isinstance(text, str) and bool(self._database.execute(query, [self._hash_text(text)]).fetchone())

    def __iter__(self) -> Iterator[str]:
        order = "rowid" if self._shuffle_seed is None else "hash"
        for (text,) in self._database.execute(f"SELECT text FROM texts ORDER BY {order}"):
            yield text.decode(errors="surrogatepass")


def shuffle_texts(texts: Iterable[str], seed: int) -> TextStore:
    """Strip, deduplicate and shuffle `texts`."""
    return TextStore(map(str.strip, texts), seed)


def take_characters(texts: Iterable[str], character_count: float) -> list[str]:
    """Return the shortest prefix of `texts` that has at least `character_count` characters, or all of them."""
    prefix = []
    for text in texts:
        if character_count <= 0:
            break
        prefix.append(text)
        character_count -= len(text)
    return prefix
