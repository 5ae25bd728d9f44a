"""English texts for a text tower whose data has few or none, made of WordNet's nouns.

timm ships their names and definitions. Calibration and evaluation draw from different halves.
"""

from functools import cache
from random import Random

from pipeline.data.sampling import Subset
from pipeline_runtime.matching import USUAL_TEMPLATE

_MOST_DEFINITIONS = 10


@cache
def _nouns() -> dict[str, tuple[str, str]]:
    """Return each synset's first name and its definition."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo("imagenet-22k")
    # The teddy bear is among the thousand classes only.
    synsets = sorted({*info.label_names(), *ImageNetInfo().label_names()})
    described = (info.label_name_to_description(x, detailed=True) for x in synsets)
    parts = (text.partition(": ") for text in described)
    nouns = ((names.partition(",")[0], definition) for names, _, definition in parts)
    return dict(zip(synsets, nouns, strict=True))


@cache
def _half(role: Subset) -> list[tuple[str, str]]:
    return [*_nouns().values()][role == "evaluation" :: 2]


def synset_name(synset: str) -> str | None:
    return _nouns().get(synset.lower(), (None,))[0]


def stock_prompt(seed: str, role: Subset) -> str:
    return USUAL_TEMPLATE.format(Random(seed).choice(_half(role))[0])


def stock_text(seed: str, role: Subset) -> str:
    """Return a name, a prompt, a sentence or a passage. The same seed gives the same text."""
    random = Random(seed)
    (name, definition), *others = random.sample(_half(role), random.randint(3, _MOST_DEFINITIONS))
    passage = ". ".join(definition for _, definition in others)
    forms = name, USUAL_TEMPLATE.format(name), f"{name}, {definition}", passage
    return random.choices(forms, weights=(1, 2, 2, 1))[0]
