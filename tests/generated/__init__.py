"""Seeded random graphs, in the spellings that exporters give."""

from functools import cache

from tests.generated.draft import Case, Draft
from tests.generated.networks import convolutional, perceptron, recommender
from tests.generated.transformers import cross_attention, text_encoder, vision_transformer

FAMILIES = (
    text_encoder,
    vision_transformer,
    convolutional,
    perceptron,
    cross_attention,
    recommender,
)


@cache
def generated(seed) -> Case:
    draft = Draft(seed)
    FAMILIES[seed % len(FAMILIES)](draft)
    return draft.finish()
