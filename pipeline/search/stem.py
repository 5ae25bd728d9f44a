"""Trying in int8 the patch embedding, which the quantizer by itself keeps exact."""

from pipeline.passes.quantize import EXACT_STEM, QuantizeResult
from pipeline.search.trials import Trial, Trials


def search_stem(trials: Trials, start: Trial, allowed_strain: float) -> Trial:
    """The model with it, or ``start`` if that is not accurate enough."""
    index, quantizer = start.quantizer
    result = start.artifacts[index].result
    if not isinstance(result, QuantizeResult) or result.mode != "auto":
        return start
    names = result.left_in_float.get(EXACT_STEM)
    has_static_scales = "static" in result.schemes.values()
    if not (names and has_static_scales) or start.risk.steady_strain > allowed_strain:
        return start
    passes = [*start.passes]
    passes[index] = quantizer.with_schemes(dict.fromkeys(names, "static"))
    trial = trials.attempt("the patch embedding in int8", passes)
    return trial if trial.risk.steady_strain <= allowed_strain else start
