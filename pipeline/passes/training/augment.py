"""New samples made of two stored ones. They need no label, since fp32 answers for them.

A model is sure of the samples that it was trained on, so those alone say little of where its
answers change. Mixtures of them lie near those places.
"""

import numpy as np
import torch
from torch.nn import functional

from pipeline_runtime.batching import MASK, Arrays
from pipeline_runtime.signature import Signature

_LEAST_SIDE = 0.55
_MIXED_SHARE = 0.5
_STRAY_TOKENS = 0.04


def varied(
    sample: Arrays, other: Arrays, signature: Signature, random: np.random.Generator
) -> Arrays:
    """Return a sample of the same shapes. What is neither text nor an image stays as it is."""
    if signature.takes_text and sample["input_ids"].ndim == 2:
        return sample | {"input_ids": _spliced(sample, other, random)}
    name = signature.inputs[0].name
    image, second = sample[name], other[name]
    is_image = signature.inputs[0].role == "image" and len(sample) == 1 and image.ndim == 4
    if not is_image or image.dtype != np.float32 or image.shape[1] not in (1, 3):
        return sample
    image = _cropped(image, random)
    if image.shape == second.shape and random.random() < _MIXED_SHARE:
        image = image + np.float32(random.uniform(0, 0.5)) * (_cropped(second, random) - image)
    return {name: image}


def _spliced(sample: Arrays, other: Arrays, random: np.random.Generator) -> np.ndarray:
    """Give a text the beginning or the end of another, and a few stray tokens."""
    ids, given = sample["input_ids"].copy(), other["input_ids"][0, _words(other)]
    places = _words(sample)
    if not (len(places) and len(given)):
        return ids
    count = random.integers(min(len(places), len(given)) + 1)
    if random.random() < 0.5:
        places, given = places[::-1], given[::-1]
    ids[0, places[:count]] = given[:count]
    strays = places[random.random(len(places)) < _STRAY_TOKENS]
    words = ids[0, places]
    ids[0, strays] = random.integers(words.min(), words.max() + 1, len(strays))
    return ids


def _words(sample: Arrays) -> np.ndarray:
    """Return the places of a text's tokens, without the first, the separators and the padding."""
    ids = sample["input_ids"][0]
    real = np.flatnonzero(sample[MASK][0]) if MASK in sample else np.arange(len(ids))
    return real[1:][ids[real[1:]] != ids[real[-1:]]]


def _cropped(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    sides = np.array(image.shape[2:])
    height, width = sizes = np.ceil(sides * random.uniform(_LEAST_SIDE, 1, 2)).astype(int)
    top, left = random.integers(sides - sizes + 1)
    part = torch.tensor(image[..., top : top + height, left : left + width])
    part = part.flip(-1) if random.random() < 0.5 else part
    return functional.interpolate(part, image.shape[2:], mode="bilinear").numpy()
