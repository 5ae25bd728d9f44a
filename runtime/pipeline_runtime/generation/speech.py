"""What is particular to Whisper's decoding: its loops, and its timestamps."""

import zlib

import numpy as np

from pipeline_runtime.generation.rules import Timestamps

LOOPING_RATIO = 2.4
"""Whisper's own code takes a text for a loop if it compresses by more than this."""

_FRAMES_PER_TIMESTAMP = 2


def compression_ratio(text: str) -> float:
    data = text.strip().encode()
    return len(data) / len(zlib.compress(data))


def keep_timestamps_in_order(
    scores: np.ndarray, written: list[int], rules: Timestamps, end: int
) -> None:
    """Ban the tokens that would break the pattern of a start time, a text and an end time."""
    zero = rules.first_token
    times = [token for token in written if token >= zero]
    is_after_time = bool(written) and written[-1] >= zero
    is_after_segment = is_after_time and len(written) > 1 and written[-2] < zero
    # This is the token that asks for no timestamps.
    scores[zero - 1] = -np.inf
    if not written:
        scores[:zero] = -np.inf
        if rules.latest_start is not None:
            scores[zero + rules.latest_start + 1 :] = -np.inf
    elif is_after_segment:
        scores[:end] = scores[zero : times[-1]] = -np.inf
    elif is_after_time:
        scores[zero:] = -np.inf
    elif times:
        scores[zero : times[-1] + 1] = -np.inf
    if np.logaddexp.reduce(scores[zero:]) > scores[:zero].max():
        scores[:zero] = -np.inf


def finished_segments(written: list[int], rules: Timestamps) -> tuple[list[int], int | None]:
    """Drop a last segment that has no end time.

    Return the other tokens, and the frame from which the recording must be heard again, if any.
    """
    is_time = [token >= rules.first_token for token in written]
    ends = [index for index in range(len(written) - 1) if is_time[index] and is_time[index + 1]]
    if not ends or is_time[-2:] == [False, True]:
        return written, None
    return written[: ends[-1] + 1], (written[ends[-1]] - rules.first_token) * _FRAMES_PER_TIMESTAMP
