"""Hot words: phrases to boost, matched simultaneously by an automaton (Aho and Corasick 1975)."""

import collections
from collections.abc import Sequence

import numpy as np

from rnnhub.decoding.ctc.alphabet import Alphabet
from rnnhub.kernels.cpu.ctc.search import HotWordAutomaton
from rnnhub.utils.errors import RnnhubError


def build_hot_word_automaton(phrases: Sequence[str], boost: float, alphabet: Alphabet) -> HotWordAutomaton:
    """Build the automaton. A partial match gets `boost` per letter, which it keeps once it matches as whole words.

    The initial state is state 0's successor on a space, or state 0 if the alphabet has no space.
    """
    delimiter = [alphabet.space] if alphabet.separator else []
    children: list[dict[int, int]] = [{}]
    letter_counts, final_states = [0], []
    for phrase in phrases:
        if not (symbols := alphabet.encode(phrase, f"The hot word {phrase!r}")):
            raise RnnhubError("A phrase in hot_words is empty.")
        state = 0
        for symbol in [*delimiter, *symbols, *delimiter]:
            if symbol not in children[state]:
                children[state][symbol] = len(children)
                children.append({})
                letter_counts.append(letter_counts[state] + (symbol != alphabet.space))
            state = children[state][symbol]
        final_states.append(state)

    used_symbols = sorted(set().union(*children))
    columns = np.zeros(len(alphabet), np.int32)
    columns[used_symbols] = 1 + np.arange(len(used_symbols))
    transitions = np.zeros((len(children), 1 + len(used_symbols)), np.int32)
    match_bonus, partial_bonus = np.zeros(len(children)), boost * np.array(letter_counts, float)
    match_bonus[final_states] = partial_bonus[final_states]
    # A state's fallback is its longest proper suffix that is also a state. Breadth-first order processes that first.
    queue = collections.deque([(0, 0)])
    while queue:
        state, fallback = queue.popleft()
        transitions[state] = transitions[fallback]
        match_bonus[state] += match_bonus[fallback]
        if not children[state]:
            partial_bonus[state] = partial_bonus[fallback]
        for symbol, child in children[state].items():
            queue.append((child, int(transitions[state, columns[symbol]])))
            transitions[state, columns[symbol]] = child
    return HotWordAutomaton(columns, transitions, match_bonus, partial_bonus)
