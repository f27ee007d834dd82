"""The CTC forward-backward algorithm on probabilities rescaled at each frame, which avoids a logarithm per state."""

import numpy as np
from numba.extending import register_jitable

MIN_PROBABILITY = 1e-280  # relative to a frame's total; smaller values are flushed to zero, since denormals are slow
MIN_OVERLAP = 1e-200  # below this sum of forward * backward, the flushed values may affect the result


@register_jitable
def run_forward_backward(probabilities: np.ndarray, targets: np.ndarray, posteriors: np.ndarray) -> float:
    """Compute the CTC loss of one sequence, and add each symbol's posterior to `posteriors`.

    Args:
        probabilities: (frames, symbols), with the blank at index 0.
        targets: (length,).
        posteriors: (frames, symbols).

    Returns:
        The negative log-likelihood, or NaN if the range of float64 is insufficient.
    """
    frame_count, state_count = len(probabilities), 2 * len(targets) + 1
    labels, can_skip = np.zeros(state_count, np.uint32), np.zeros(state_count + 2)
    for index in range(len(targets)):
        labels[2 * index + 1] = targets[index]
        can_skip[2 * index + 1] = index > 0 and targets[index] != targets[index - 1]
    forward, loss = np.zeros((frame_count + 1, state_count + 2)), 0.0  # two leading columns of zero padding
    forward[0, 2] = scale = 1.0
    for time in range(frame_count):
        previous, current, frame, total = forward[time], forward[time + 1], probabilities[time], 0.0
        # Only states that are reachable from the start and can still reach the end.
        for state in range(max(0, state_count - 2 * (frame_count - time)), min(state_count, 2 * time + 2)):
            value = (previous[state + 2] + previous[state + 1] + previous[state] * can_skip[state]) * scale
            current[state + 2] = value * frame[labels[state]] if value > MIN_PROBABILITY else 0.0
            total += current[state + 2]
        if not total > MIN_OVERLAP:
            return np.nan
        loss, scale = loss - np.log(total), 1 / total
    backward, sums = np.zeros(state_count + 2), np.zeros(probabilities.shape[1])
    backward[state_count - 1] = scale = 1.0
    for time in range(frame_count - 1, -1, -1):
        current, frame, total, forward_total = forward[time + 1], probabilities[time], 0.0, 0.0
        sums[:] = 0
        for state in range(max(0, state_count - 2 * (frame_count - time)), min(state_count, 2 * time + 2)):
            value = (backward[state] + backward[state + 1] + backward[state + 2] * can_skip[state + 2]) * scale
            value = value if value > MIN_PROBABILITY else 0.0
            sums[labels[state]] += value * current[state + 2]
            backward[state] = value * frame[labels[state]]
            total, forward_total = total + backward[state], forward_total + current[state + 2]
        overlap = sums.sum()
        if not min(overlap / forward_total, total) > MIN_OVERLAP:
            return np.nan
        for symbol in range(len(sums)):
            posteriors[time, symbol] += sums[symbol] / overlap
        scale = 1 / total
    return loss
