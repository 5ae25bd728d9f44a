"""The options of Olive's ONNX quantization passes, as those of ``quantize``."""

from typing import Any, get_args

from pipeline.compat.translate.model import InputModel
from pipeline.compat.translate.section import Names, Section, slip_for
from pipeline.passes.quantize import Operator
from pipeline.targets.base import DEFAULT_TARGET
from pipeline_runtime.errors import listing

_OPERATORS = get_args(Operator)


def _types(*names: str) -> dict[str, str]:
    """Return the integer types by name, also as older recipes and ONNX Runtime spell them."""
    return {spelling: name for name in names for spelling in (name, f"Q{name}")}


def quantize_options(section: Section, mode: str | None, model: InputModel) -> dict[str, Any]:
    """Translate a quantization pass's options. ``mode`` is what the pass's own name says."""
    mode = section.choice("quant_mode", {"static": "static", "dynamic": "dynamic"}) or mode
    extra = section.inner("extra_options")
    weights = _types("int8", "uint8")
    options = {
        "weight_type": section.choice("precision", weights)
        or section.choice("weight_type", weights),
        "per_channel": section.take("per_channel", bool),
        "reduce_range": section.take("reduce_range", bool),
        "operators": _operators(section),
        "keep_float": layer_names(section.take("nodes_to_exclude", Names, []), model) or None,
    }
    section.only("weight_symmetric", True)
    extra.only("WeightSymmetric", True)
    if mode == "dynamic":
        options["mode"] = "dynamic"
        section.idle("activation_type", "calibrate_method", "quant_format")
        section.only("activation_symmetric", False)
    else:
        options |= _static_options(section, extra)
    extra.finish()
    return {name: value for name, value in options.items() if value is not None}


def _static_options(section: Section, extra: Section) -> dict[str, Any]:
    activations = section.choice("activation_type", _types("uint8", "int8", "uint16", "int16"))
    symmetric = section.take("activation_symmetric", bool, extra.take("ActivationSymmetric", bool))
    method = section.choice(
        "calibrate_method", {n: n.lower() for n in ("MinMax", "Percentile", "Entropy")}
    )
    form = section.choice("quant_format", {"QDQ": "QDQ", "QOperator": "QOperator"})
    section.idle("calibration_providers", "prepare_qdq_config")
    if section.take("prepare_qnn_config", bool):
        section.leave_out("prepare_qnn_config", "QNN's configuration")
    if form == "QOperator":
        section.note(
            "quant_format",
            "each layer takes the form that suits it, which is not always QOperator.",
        )
    needs_qdq = symmetric or activations not in (None, "uint8") or method not in (None, "minmax")
    if form == "QDQ" or needs_qdq:
        options = {"activation_type": activations, "symmetric": symmetric, "calibration": method}
        return {"mode": "static", **options}
    if method:
        section.note(
            "calibrate_method",
            "each layer gets the ranges that suit it, which "
            "may be clipped or found at run time. For MinMax throughout, set quant_format to QDQ.",
        )
    # Olive's default is QDQ, in standard operators. A GPU provider has a form of its own.
    is_for_cpu = section.draft.recipe.get("providers", [DEFAULT_TARGET]) == [DEFAULT_TARGET]
    return {
        "activation_type": activations,
        "target": "portable" if is_for_cpu and not form else None,
    }


def _operators(section: Section) -> list[str] | None:
    wanted, excluded = (_op_types(section, f"op_types_to_{v}") for v in ("quantize", "exclude"))
    if others := [name for name in wanted if name not in _OPERATORS]:
        section.note("op_types_to_quantize", f"{listing(others, 20)} stay in float.")
    chosen = [
        name for name in _OPERATORS if name in (wanted or _OPERATORS) and name not in excluded
    ]
    if not chosen:
        key = "op_types_to_quantize" if wanted else "op_types_to_exclude"
        raise section.refusal(key, f"it leaves none of {listing(_OPERATORS, 4)} to quantize")
    return None if len(chosen) == len(_OPERATORS) else chosen


def _op_types(section: Section, key: str) -> list[str]:
    names = section.take(key, Names, [])
    for name in (name for name in names if name not in _OPERATORS):
        from onnx.defs import has

        # Any other name that ONNX lacks may be one of a runtime's own operators.
        if not has(name) and (meant := slip_for(name, _OPERATORS)):
            raise section.refusal(key, f"there is no operator {name!r}. Did you mean {meant!r}?")
    return names


def layer_names(nodes: list[str], model: InputModel) -> list[str]:
    """Turn Olive's node names, such as ``/encoder/dense/MatMul``, into ours: ``encoder.dense``."""
    return [
        ".".join(name.split("/")[1:-1]) or name
        if name.startswith("/") and not model.is_onnx
        else name
        for name in nodes
    ]
