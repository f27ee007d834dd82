"""The adding problem (Hochreiter and Schmidhuber 1997, in the form of Le et al. 2015): a test of long memory."""

import numpy as np

from rnnhub.utils.errors import RnnhubError

MAX_LENGTH = 5000  # steps; the training split then takes 1.6 GB


def adding_problem(rows: int, length: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Generate sequences whose target is the sum of two marked values. Always predicting 1 gives an MSE of 1/6.

    Args:
        rows: The number of sequences.
        length: The number of steps per sequence, from 2 to 5,000.
        seed: The random seed.

    Returns:
        Sequences of shape (rows, length, 2) and targets of shape (rows,). Each step has a uniform value in [0, 1) and
        a marker, which is 1 at one step in each half of the sequence.
    """
    if not 2 <= length <= MAX_LENGTH:
        raise RnnhubError(f"The adding problem has from 2 to {MAX_LENGTH:,} steps; got {length}.")
    rng, sequences = np.random.default_rng([seed, length]), np.zeros((rows, length, 2))
    sequences[..., 0] = rng.random((rows, length))
    marked = rng.integers([0, length // 2], [length // 2, length], (rows, 2))
    np.put_along_axis(sequences[..., 1], marked, 1, axis=1)
    return sequences, sequences.prod(2).sum(1)
