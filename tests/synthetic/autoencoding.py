"""Lines of independent words, which a decoder can predict only from the encoded vector."""

import random

SLOTS = [
    ["we", "Bo", "Ada"],
    ["saw", "met", "fed"],
    ["old", "big", "wet"],
    ["cats", "dogs", "hens"],
]


def make_notes(rows, seed=0):
    """Return lines of four independently sampled words."""
    rng = random.Random(seed)
    return [" ".join(map(rng.choice, SLOTS)) for _ in range(rows)]


def write_autoencoding_data(directory, rows=120, seed=0):
    (path := directory / f"notes-{seed}.txt").write_text(
        "".join(f"{note}\n" for note in make_notes(rows, seed)), "utf-8"
    )
    return path
