"""Trees whose labels and structure are determined by their words."""

import random

CUES = {"neg": ["awful", "dull"], "pos": ["great", "lovely"], "mid": ["plain", "usual"]}


def make_bracketed_trees(rows, seed=0, cues=CUES):
    """Return distinct trees, such as "the old film is not great ." A cue word sets the label; "not" overrides it."""
    rng, trees = random.Random(seed), {}
    while len(trees) < rows:
        label = list(cues)[len(trees) % len(cues)]
        predicate = f"({label} {rng.choice(cues[label])})"
        if rng.random() < 0.3:
            label = "neg"
            predicate = f"({label} (mid not) {predicate})"
        subject = f"(mid {rng.choice(['film', 'plot', 'cast', 'book', 'song', 'end'])})"
        for word in [*rng.sample(["old", "new", "long", "last"], rng.randint(0, 2)), rng.choice(["the", "a"])]:
            subject = f"(mid (mid {word}) {subject})"
        verb = rng.choice(["is", "was"])
        trees[f"({label} {subject} ({label} ({label} (mid {verb}) {predicate}) (mid .)))"] = None
    return list(trees)


def write_tree_data(directory, rows=120, seed=0):
    (path := directory / f"trees-{seed}.txt").write_text(
        "".join(f"{tree}\n" for tree in make_bracketed_trees(rows, seed)), "utf-8"
    )
    return path
