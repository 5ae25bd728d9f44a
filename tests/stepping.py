"""Runs a graph with nothing but NumPy and ONNX Runtime, so that any release can be put to it.

``python stepping.py MODEL FEED RESULT`` reads the first step's inputs from FEED. A decoder takes
more steps on the cache that it returned, as Optimum feeds it. The first output of each is saved.
"""

import sys

import numpy as np
import onnxruntime as ort

STEPS = 4


def first_outputs(path, feed):
    session, feed, found = ort.InferenceSession(path), dict(feed), []
    names = [output.name for output in session.get_outputs()]
    for step in range(STEPS if "present" in names[-1] else 1):
        first, *presents = session.run(None, feed)
        found.append(first.ravel())
        for name, array in zip(names[1:], presents, strict=True):
            past = name.replace("present.", "past_key_values.").replace("present_", "past_")
            # The cross-attention's keys and values are those of the first step.
            if past in feed and not (step and ".encoder." in name):
                feed[past] = array
        feed |= _next_token(feed, step) if "present" in names[-1] else {}
    return found


def _next_token(feed, step):
    inputs = {"input_ids": np.array([[7 + step]], np.int64)}
    if "use_cache_branch" in feed:
        return inputs | {"use_cache_branch": np.array([True])}
    length = feed["attention_mask"].shape[1]
    inputs["attention_mask"] = np.ones((1, length + 1), np.int64)
    return inputs | ({"position_ids": np.array([[length]])} if "position_ids" in feed else {})


if __name__ == "__main__":
    np.savez(sys.argv[3], *first_outputs(sys.argv[1], np.load(sys.argv[2])))
