"""A small, sound model for each task and each kind of output, and samples for it.

Each has a second output, ``extra``, that no metric reads. Labels come from a model with slightly
other weights, so that some answers are wrong and some are near ties.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from pipeline.core.cache import write_json
from pipeline.sessions import session_for
from pipeline_runtime.sessions.session import Session

SAMPLES, ROWS = 600, 728
LONGEST, WORDS, CLASSES = 16, 40, 8
SYMBOLS = "_|abcdef"

_TOKENS = """
    looked = Gather(words, input_ids)  mixed = MatMul(looked, inner)  alone = Tanh(mixed)
    real = Cast<to=1>(attention_mask)  weights = Unsqueeze(real, last)  kept = Mul(alone, weights)
    sums = ReduceSum<keepdims=0>(kept, one)  count = ReduceSum<keepdims=0>(weights, one)
    root = Sqrt(count)  pooled = Div(sums, root)
    context = Unsqueeze(pooled, one)  tokens = Add(alone, context)"""
_DENSE = "flat = Flatten(x)  mixed = MatMul(flat, inner)  pooled = Tanh(mixed)"
_FRAMES = "mean = ReduceMean<keepdims=0>(x, one)  mixed = MatMul(mean, inner)  pooled = Tanh(mixed)"
_ROW = "MatMul(pooled, classes)"
_NUMBER = "MatMul(pooled, single)"


@dataclass(frozen=True)
class Case:
    task: str
    outputs: str
    body: str
    inputs: str = "float[n, 64] x"
    role: str | None = None
    """Where the recipe has to state it."""
    has_softmax: bool = False
    """Then a shift of all its scores alike is no damage."""
    label: Callable[[list[np.ndarray]], Any] | None = None
    """From one sample's outputs."""

    @property
    def output(self) -> str:
        return self.outputs.split("] ")[1].split(",")[0]

    @property
    def is_text(self) -> bool:
        return "input_ids" in self.inputs


def _best(outputs: list[np.ndarray]) -> Any:
    return outputs[0].argmax(axis=-1).tolist()


def _hidden_token(outputs: list[np.ndarray]) -> Any:
    return {"position": 1, "token": int(outputs[0][1].argmax())}


def _span(outputs: list[np.ndarray]) -> Any:
    """Each token is one word of the context."""
    count = len(outputs[0])
    first, last = divmod(np.triu(outputs[0][:, None] + outputs[1] + 1e3).argmax(), count)
    words = [f"w{number:x}" for number in range(count)]
    spans = [[3 * number, 3 * number + 2] for number in range(count)]
    return {
        "context": " ".join(words),
        "spans": spans,
        "answers": [" ".join(words[first : last + 1])],
    }


def _objects(outputs: list[np.ndarray]) -> Any:
    queries, classes = np.nonzero(outputs[0] > 0)
    centres, sizes = np.split(outputs[1][queries], 2, axis=1)
    return {"boxes": np.c_[centres - sizes / 2, centres + sizes / 2], "classes": classes}


def _transcript(outputs: list[np.ndarray]) -> Any:
    return "".join(SYMBOLS[best].strip("_") for best, _ in groupby(_best(outputs))).replace(
        "|", " "
    )


_TEXT = "int64[n, t] input_ids, int64[n, t] attention_mask"
_SCORES, _ONE = f"float[n, {CLASSES}] logits", "float[n, 1] y"
_VOCABULARY = f"float[n, t, {WORDS}]"
_OFFSET_ROWS = (
    "plain = MatMul(tokens, vocabulary)  own = MatMul(tokens, single)  level = Mul(own, large)  "
)
_PIXELS = (
    "plane = Reshape(pooled, by_pixel)  near = Conv<pads=[1, 1, 1, 1]>(plane, window)"
    "  features = Tanh(near)  "
)
_UNIT = "length = ReduceL2(pooled, last)  y = Div(pooled, length)"

MODELS = {
    "image-classification": Case(
        "image-classification",
        _SCORES,
        f"logits = {_ROW}",
        "float[n, 1, 8, 8] x",
        has_softmax=True,
        label=_best,
    ),
    "text-classification": Case(
        "text-classification", _SCORES, f"logits = {_ROW}", _TEXT, has_softmax=True, label=_best
    ),
    "token-classification": Case(
        "token-classification",
        f"float[n, t, {CLASSES}] logits",
        "logits = MatMul(tokens, classes)",
        _TEXT,
        has_softmax=True,
        label=_best,
    ),
    "question-answering": Case(
        "question-answering",
        "float[n, t] start, float[n, t] end",
        "both = MatMul(tokens, classes)  start = Gather<axis=2>(both, first)"
        "  end = Gather<axis=2>(both, second)",
        _TEXT,
        label=_span,
    ),
    "fill-mask": Case(
        "fill-mask",
        f"{_VOCABULARY} logits",
        "logits = MatMul(tokens, vocabulary)",
        _TEXT,
        has_softmax=True,
        label=_hidden_token,
    ),
    "embeddings": Case("embeddings", "float[n, 64] y", _UNIT, _TEXT, label=lambda y: y[0]),
    "retrieval": Case("retrieval", "float[n, 64] y", _UNIT, _TEXT, label=lambda y: y[0]),
    "reranking": Case("reranking", _ONE, f"y = {_NUMBER}", _TEXT, label=lambda y: y[0].item()),
    "image-embeddings": Case(
        "image-embeddings",
        "float[n, 64] y",
        _UNIT,
        "float[n, 1, 8, 8] x",
        label=lambda y: int(y[0][:3].argmax()),
    ),
    "object-detection": Case(
        "object-detection",
        f"float[n, 2, {CLASSES}] logits, float[n, 2, 4] pred_boxes",
        "a = MatMul(pooled, queries)  b = Reshape(a, by_query)  logits = Sub(b, rarity)"
        "  c = MatMul(pooled, classes)  d = Reshape(c, by_query)  e = Div(d, spread)"
        "  pred_boxes = Sigmoid(e)",
        "float[n, 1, 8, 8] x",
        label=_objects,
    ),
    "semantic-segmentation": Case(
        "semantic-segmentation",
        f"float[n, {CLASSES}, 8, 8] logits",
        f"{_PIXELS}logits = Conv(features, pixel_classes)",
        "float[n, 1, 8, 8] x",
        has_softmax=True,
        label=lambda y: y[0].argmax(axis=0),
    ),
    "a foreground's mask": Case(
        "semantic-segmentation",
        "float[n, 1, 8, 8] logits",
        f"{_PIXELS}logits = Conv(features, pixel_single)",
        "float[n, 1, 8, 8] x",
        label=lambda y: y[0] > 0,
    ),
    "speech-recognition": Case(
        "speech-recognition",
        f"float[n, {LONGEST}, {CLASSES}] logits",
        "heard = MatMul(x, inner)  frames = Tanh(heard)  logits = MatMul(frames, classes)",
        f"float[n, {LONGEST}, 64] x",
        has_softmax=True,
        label=_transcript,
    ),
    "click-prediction": Case(
        "click-prediction", _ONE, f"y = {_NUMBER}", label=lambda y: int(y[0][0] > 0)
    ),
    "regression": Case(
        "regression", _ONE, f"plain = {_NUMBER}  y = Add(plain, large)", label=lambda y: y[0].item()
    ),
    "multi-label": Case(
        "multi-label", _SCORES, f"logits = {_ROW}", label=lambda y: (y[0] > 0).astype(int).tolist()
    ),
    "a probability": Case(
        "tensors",
        _ONE,
        f"plain = {_NUMBER}  y = Sigmoid(plain)",
        label=lambda y: int(y[0][0] > 0.5),
    ),
    "softmax": Case(
        "tensors", f"float[n, {CLASSES}] y", f"plain = {_ROW}  y = Softmax(plain)", label=_best
    ),
    "a label": Case(
        "tensors",
        "int64[n] y",
        f"plain = {_ROW}  y = ArgMax<axis=1, keepdims=0>(plain)",
        label=lambda y: y[0].item(),
    ),
    "values in unlike units": Case(
        "tensors",
        f"float[n, {CLASSES}] y",
        f"plain = {_ROW}  moved = Add(plain, large)  y = Mul(moved, units)",
        role="values",
    ),
    "an image's embedding": Case(
        "image-classification", "float[n, 64] y", _UNIT, "float[n, 1, 8, 8] x"
    ),
    "next-token scores": Case(
        "tensors",
        f"{_VOCABULARY} logits",
        f"{_OFFSET_ROWS}logits = Add(plain, level)",
        _TEXT,
        has_softmax=True,
    ),
    "custom": Case("custom", f"float[n, {CLASSES}] y", f"y = {_ROW}"),
    "unknown, with an offset": Case(
        "tensors", f"float[n, {CLASSES}] y", f"plain = {_ROW}  y = Add(plain, large)"
    ),
}


@cache
def build(name: str, seed: int, noise: float = 0) -> onnx.ModelProto:
    case, random = MODELS[name], np.random.default_rng(seed)
    trunk = _TOKENS if case.is_text else _FRAMES if case.label is _transcript else _DENSE
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        g ({case.inputs}) => ({case.outputs}, float[n, 3] extra) {{
            {trunk}  {case.body}  extra = MatMul(pooled, other)
        }}""")
    widths = {"classes": CLASSES, "vocabulary": WORDS, "single": 1, "other": 3}
    floats = {
        **{name: random.normal(0, 0.5, (64, width)) for name, width in widths.items()},
        "inner": random.normal(0, 1 / 8, (64, 64)),
        "words": random.normal(0, 1, (WORDS, 64)),
        "units": 10.0 ** np.arange(-3, CLASSES - 3),
        "large": np.array(100),
    }
    floats["inner"] += random.normal(0, noise / 8, (64, 64))
    floats |= {"queries": random.normal(0, 0.5, (64, 2 * CLASSES))}
    floats |= {"rarity": np.array(3.5), "spread": np.array(8)}
    floats |= {"window": random.normal(0, 0.5, (16, 1, 3, 3))}
    for name, width in (("pixel_classes", CLASSES), ("pixel_single", 1)):
        floats[name] = random.normal(0, 1, (width, 16, 1, 1))
    if case.label is _objects:
        model.metadata_props.add(key="names", value=str(list("abcdefgh")))
    whole = {"by_query": [0, 2, -1], "last": [-1], "one": [1], "first": 0, "second": 1}
    whole["by_pixel"] = [0, 1, 8, 8]
    arrays = {k: v.astype(np.float32) for k, v in floats.items()} | {
        k: np.array(v) for k, v in whole.items()
    }
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(
        numpy_helper.from_array(x, k) for k, x in arrays.items() if k in used
    )
    return model


def save(name: str, seed: int, file: Path) -> None:
    onnx.save(build(name, seed), file)
    if MODELS[name].label is _transcript:
        write_json(file.with_name("vocab.json"), {x: i for i, x in enumerate(SYMBOLS)})
        tokenizer = {"tokenizer_class": "Wav2Vec2CTCTokenizer", "pad_token": SYMBOLS[0]}
        write_json(file.with_name("tokenizer_config.json"), tokenizer)


def _clear_frames(model: Session, random: np.random.Generator) -> np.ndarray:
    """A trained recognizer is sure of most frames. Among random ones, int8 flips a word in ten."""
    frames = random.normal(size=(2, LONGEST, 64)).astype(np.float32)
    second, best = np.sort(model.run({"x": frames})["logits"]).T[-2:]
    return frames[(best - second).argmax(axis=1), np.arange(LONGEST)]


@cache
def rows(name: str, seed: int) -> list[list[tuple[dict[str, np.ndarray], Any]]]:
    """The labelled samples of each row. A row may be a pair, or a query with its documents."""
    case, random = MODELS[name], np.random.default_rng([seed, 1])
    session = session_for(build(name, seed, noise=0.15).SerializeToString())
    sound = session_for(build(name, seed).SerializeToString())

    def sample(length: int) -> tuple[dict[str, np.ndarray], Any]:
        inputs = {
            "input_ids": random.integers(0, WORDS, length),
            "attention_mask": np.ones(length, int),
        }
        if not case.is_text:
            inputs = {"x": random.normal(size=session.input_shapes["x"][1:]).astype(np.float32)}
        if case.label is _transcript:
            inputs = {"x": _clear_frames(sound, random)}
        outputs = session.run({key: array[np.newaxis] for key, array in inputs.items()})
        return inputs, case.label and case.label([y[0] for y in outputs.values()])

    found: list[list[tuple[dict[str, np.ndarray], Any]]] = []
    for number, length in enumerate(random.integers(4, LONGEST + 1, ROWS)):
        inputs, label = sample(length)
        if case.task == "embeddings":
            other, vector = sample(length)
            pair = {"pair": number, "score": float(label @ vector)}
            found.append([(inputs, pair), (other, pair)])
            continue
        if case.task == "retrieval":
            # The query is its document's first four fifths.
            query = {key: array[: 4 * length // 5] for key, array in inputs.items()}
            asked = {"query": number, "grades": {str(number): 1}}
            found.append([(inputs, {"document": number}), (query, asked)])
            continue
        if case.task == "reranking":
            best_first = sorted([(inputs, label), sample(length)], key=lambda pair: -pair[1])
            asked = {"query": number, "grades": {"0": 1}}
            found.append([(x, asked | {"document": i}) for i, (x, _) in enumerate(best_first)])
            continue
        found.append([(inputs, label | {"question": number} if case.label is _span else label)])
    return found
