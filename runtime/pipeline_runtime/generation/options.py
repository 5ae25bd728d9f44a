"""The options of one call of ``predict`` or ``stream``, and how a token is drawn under them."""

import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic_core import ValidationError

from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.generation.rules import Generation
from pipeline_runtime.records import Check, Record

_Count = Annotated[int, Check(gt=0)]
_RULES = {"max_new_tokens", "stop_strings", "repetition_penalty", "num_beams"}


class CallOptions(Record, frozen=True):
    """Those that are ``None`` stay as the model was judged."""

    max_new_tokens: _Count | None = None
    stop_strings: tuple[Annotated[str, Check(min_length=1)], ...] | None = None
    repetition_penalty: Annotated[float, Check(gt=0, allow_inf_nan=False)] | None = None
    num_beams: _Count | None = None
    temperature: Annotated[float, Check(ge=0, allow_inf_nan=False)] = 0
    top_k: _Count | None = None
    top_p: Annotated[float, Check(gt=0, le=1)] = 1
    seed: Annotated[int, Check(ge=0)] | None = None
    speculate: bool = True

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        for name in given.keys() - cls.model_fields.keys():
            raise PipelineError(
                f"there is no option {name!r}. {suggestion(name, cls.model_fields)}"
            )
        if given.keys() & {"top_k", "top_p"} and "temperature" not in given:
            warnings.warn(
                "top_k and top_p act only with a temperature, so the text is greedy.", stacklevel=2
            )
        if isinstance(text := given.get("stop_strings"), str):
            given = {**given, "stop_strings": [text]}
        try:
            return cls(**given)
        except ValidationError as error:
            fault = error.errors()[0]
            message = f"{fault['loc'][0]}: {fault['msg']}, not {fault['input']!r:.60}"
            raise PipelineError(message) from None

    def applied_to(self, rules: Generation) -> Generation:
        changes = {name: x for name, x in self if name in _RULES and x is not None}
        if self.max_new_tokens:
            changes["max_length"] = None
        if (self.num_beams or 1) > 1 and not rules.can_search_beams:
            raise PipelineError(
                "num_beams: beams are for models that translate, summarize or read images"
            )
        if self.temperature:
            if (self.num_beams or 1) > 1:
                raise PipelineError("num_beams: beams cannot go with a temperature")
            changes |= {"num_beams": 1, "retry_temperatures": ()}
        return rules.model_copy(update=changes)

    def draw(self, scores: np.ndarray, temperature: float, random: np.random.Generator) -> int:
        """Sample a token. As in transformers, ``top_k`` acts first, and ``top_p`` on the rest."""
        tokens = np.arange(len(scores))
        if self.top_k and self.top_k < len(tokens):
            tokens = np.sort(np.argpartition(scores, -self.top_k)[-self.top_k :])
        if self.top_p < 1:
            tokens = tokens[_nucleus(scores[tokens], temperature, self.top_p)]
        # With the same noise, two models that are nearly equal sample nearly the same text.
        noise = random.random(len(scores))[tokens]
        return int(tokens[(scores[tokens] - temperature * np.log(-np.log1p(-noise))).argmax()])


def _nucleus(scores: np.ndarray, temperature: float, mass: float) -> np.ndarray:
    """Return the places of the fewest scores whose probabilities add up to ``mass``."""
    chances = np.exp((scores - scores.max()).astype(np.float64) / temperature)
    chances /= chances.sum()
    # All that are less likely add up to less than what is left out, so they need no sorting.
    places = np.flatnonzero(~(chances < (1 - mass) / len(chances)))
    places = places[np.argsort(-chances[places], kind="stable")]
    return places[: np.searchsorted(chances[places].cumsum(), mass) + 1]
