"""Attention in its several spellings, and the models built on it."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from tests.graphs import ints

LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Style:
    """One model spells all its blocks alike."""

    heads: int
    size: int
    layout: str
    scaling: str
    guards: bool
    """Whether NaN after the softmax is replaced by zero."""

    @property
    def width(self):
        return self.heads * self.size


def style_of(d):
    layouts = ["separate", "separate", "split", "stacked", "tokens first", "interleaved"]
    layout = d.choose(*layouts, *["operator", "grouped"] * 2 * (d.opset >= 23))
    heads, size = d.choose((2, 16), (2, 7), (3, 5), (4, 8), (1, 12))
    return Style(heads, size, layout, d.choose("Mul", "Div", "query", "both"), d.chance(0.4))


def attention(d, style, x, memory, masks=(), hide=None):
    """``masks`` are added to the scores; ``hide`` is a condition and the score to select by it."""
    heads, size, width = style.heads, style.size, style.width
    if style.layout in ("operator", "grouped"):
        shared = heads if style.layout == "operator" else 1
        q = d.linear(x, width, width)
        k, v = (d.linear(memory, width, shared * size) for _ in range(2))
        masks = [*masks, *([d.op("Where", hide[0], hide[1], 0.0)] if hide else [])]
        if masks:
            lengths = [d.op("Shape", y, start=1, end=2) for y in (x, memory)]
            masks = [d.op("Expand", d.op("Sum", *masks), d.op("Concat", *lengths, axis=0))]
        counts = {"q_num_heads": heads, "kv_num_heads": shared}
        mixed = d.op("Attention", q, k, v, *masks, **counts, scale=size**-0.5)
        return d.linear(mixed, width, width)

    q, k, v = _heads(d, style, x, memory)
    k = d.op("Transpose", k, perm=[0, 1, 3, 2])
    if style.scaling == "both":
        q, k = d.op("Mul", q, size**-0.25), d.op("Mul", k, size**-0.25)
    elif style.scaling == "query":
        q = d.op("Mul", size**-0.5, q)
    scores = d.tap(d.op("MatMul", q, k))
    if style.scaling in ("Mul", "Div"):
        scores = d.op(style.scaling, scores, size ** (0.5 if style.scaling == "Div" else -0.5))
    for mask in masks:
        scores = d.op("Add", *d.choose((scores, mask), (mask, scores)))
    if hide:
        scores = d.op("Where", *hide, scores)
    weights = d.tap(d.op("Softmax", scores, axis=d.choose(-1, 3)))
    if style.guards:
        weights = d.op("Where", d.op("IsNaN", weights), 0.0, weights)
    mixed = d.tap(d.op("MatMul", weights, v))
    if style.layout == "tokens first":
        rows = d.op("Reshape", d.op("Transpose", mixed, perm=[2, 0, 1, 3]), ints(-1, width))
        shape = d.op("Gather", d.op("Shape", x), ints(1, 0, 2))
        return _swapped(d, d.op("Reshape", d.gemm(rows, width, width), shape))
    joined = d.op("Reshape", d.op("Transpose", mixed, perm=[0, 2, 1, 3]), _shape(d, x, width))
    return d.linear(joined, width, width)


def _swapped(d, x):
    return d.op("Transpose", x, perm=[1, 0, 2])


def _shape(d, x, *tail):
    """The first two sizes of ``x``, then ``tail``."""
    if d.chance(0.5):
        return ints(0, 0, *tail)
    return d.op("Concat", d.op("Slice", d.op("Shape", x), ints(0), ints(2)), ints(*tail), axis=0)


def _heads(d, style, x, memory):
    """Q, K and V as ``[batch, heads, tokens, size]``."""
    heads, size, width = style.heads, style.size, style.width

    def split(y, tail=(heads, size), perm=(0, 2, 1, 3)):
        return d.op("Transpose", d.op("Reshape", y, _shape(d, y, *tail)), perm=perm)

    if style.layout == "stacked" and x == memory:
        stack = split(d.linear(x, width, 3 * width), (3, heads, size), (2, 0, 3, 1, 4))
        return [d.op("Gather", stack, np.int64(index)) for index in range(3)]
    if style.layout == "split" and x == memory:
        return map(split, d.split(d.linear(x, width, 3 * width), [width] * 3, d.choose(-1, 2)))
    if style.layout == "tokens first":
        parts = (d.linear(_swapped(d, y), width, width, None, False) for y in (x, memory, memory))
        return [split(y, perm=(1, 2, 0, 3)) for y in parts]
    parts = [d.linear(y, width, width) for y in (x, memory, memory)]
    if style.layout == "interleaved":
        return [split(y, (size, heads), (0, 3, 1, 2)) for y in parts]
    return map(split, parts)


def blocks(d, style, x, masks=(), hide=None):
    width, hidden, normalizes_first = style.width, d.choose(19, 32, 64), d.chance(0.5)
    # As in ALBERT, where every block has the same weights.
    shares = d.chance(0.15)
    weights = [
        d.constant(d.weight(*s)) if shares else None for s in ((width, hidden), (hidden, width))
    ]

    def mlp(y):
        inner = d.tap(d.activation(d.linear(y, width, hidden, weights[0])), per_token=True)
        return d.linear(inner, hidden, width, weights[1])

    for _ in range(4 if shares else d.choose(1, 2)):
        for part in (lambda y: attention(d, style, y, y, masks, hide), mlp):
            if normalizes_first:
                x = d.op("Add", x, part(d.tap(d.norm(x, width), per_token=True)))
            else:
                x = d.norm(d.op("Add", part(x), x), width)
            d.tap(x, per_token=True)
    return x


def _ragged(random, shape, made):
    """Whole, padded on the right or the left, or with holes. The first token is never padding."""
    positions, ends = np.arange(shape[1]), random.integers(1, shape[1] + 1, (shape[0], 1))
    kinds = [positions >= 0, positions < ends, positions >= ends, random.random(shape) < 0.7]
    return np.choose(random.integers(4, size=(shape[0], 1)), kinds) | (positions == 0)


def padding(d, axis, lowest):
    """Takes the input ``mask``. Returns what to add to the scores, and what to select."""
    mask = d.input("mask", ["batch", axis], d.choose(np.int64, np.int64, np.int32, bool), _ragged)
    mask, way = d.op("Unsqueeze", mask, axes=[1, 2]), d.choose("multiply", "where", "select")
    if way == "multiply" and np.isfinite(lowest):
        return [
            d.op("Mul", d.op("Sub", 1.0, d.op("Cast", mask, to=TensorProto.FLOAT)), lowest)
        ], None
    real = d.op("Cast", mask, to=TensorProto.BOOL)
    if way == "select":
        return [], (d.op("Not", real), lowest)
    return [d.op("Where", real, 0.0, lowest)], None


def _corner(d, table, length, axes):
    """The table's first ``length`` entries along each of the axes."""
    ends = d.op("Concat", *[length] * len(axes), axis=0)
    return d.op("Slice", table, ints(*[0] * len(axes)), ends, ints(*axes))


def _rows(d, x, width, choices):
    """A classifier on some of the tokens."""
    way = d.choose(*choices)
    if way == "slice":
        first = d.op("Slice", x, ints(0), ints(1), ints(1))
        return d.dense(d.op("Squeeze", first, axes=[1]), width, 5)
    if way == "mean":
        return d.dense(d.op("ReduceMean", x, axes=[1], keepdims=0), width, 5)
    if way == "pair":
        return d.linear(d.op("Gather", x, ints(1, 0), axis=1), width, 5, per_token=False)
    return d.dense(d.op("Gather", x, np.int64(way), axis=d.choose(1, -2)), width, 5)


def text_encoder(d):
    style, words = style_of(d), d.choose(23, 64)
    width, d.lengths["tokens"] = style.width, d.choose(6, 9, 17)
    ids = d.input(
        "ids", ["batch", "tokens"], np.int64, lambda r, shape, _: r.integers(words, size=shape)
    )
    length = d.op("Gather", d.op("Shape", ids), ints(1))
    table = d.normal(words, width)
    stored = d.constant(table)
    x = d.op("Add", d.op("Gather", stored, ids), _corner(d, d.normal(40, width), length, [0]))

    is_padded, lowest = d.chance(0.8), d.choose(LOWEST, LOWEST, -1e9, -1e4, -np.inf)
    masks, hide = padding(d, "tokens", lowest) if is_padded else ([], None)
    if is_padded and lowest == -np.inf and not style.guards:
        # A fully masked sample gives NaN, which the Attention operator never does.
        d.undoable.add("fuse_attention")
    if is_padded and lowest == -1e4:
        # So small a number leaves a fully masked sample its scores, which a length of 0 does not.
        d.undoable.add("mask_lengths")
    extra = d.choose(None, None, "causal", "bias", "nothing")
    if extra == "causal":
        # Under left padding the first token has no key to see, and so sees the padding.
        d.undoable.add("remove_padding")
        masks.append(_corner(d, np.triu(np.full((40, 40), lowest, "f"), 1), length, [0, 1]))
    elif extra == "bias":
        lead = d.choose((style.heads,), (1, style.heads))
        masks.insert(0, _corner(d, d.normal(*lead, 40, 40), length, [-2, -1]))
    elif extra == "nothing":
        visible = d.op("Expand", np.array(True), d.op("Concat", length, length, axis=0))
        masks.append(d.op("Where", visible, 0.0, lowest))
    x = blocks(d, style, d.norm(x, width), masks, hide)

    head = d.choose("rows", "rows", "any rows", "tokens", "tied", "both")
    if head in ("rows", "both"):
        d.output(_rows(d, x, width, (0, "slice")))
    if head == "any rows":
        d.output(_rows(d, x, width, (-1, "mean")))
        d.undoable.add("remove_padding")
    if head in ("tokens", "both"):
        d.output(x, per_token=True)
    if head == "tied":
        weight = d.op("Transpose", stored) if d.chance(0.5) else d.constant(table.T)
        d.output(d.linear(x, width, words, weight), per_token=True)
        if d.chance(0.5):
            d.output(d.linear(x, width, 9), per_token=True)


def vision_transformer(d):
    style, (tall, wide), (rows, columns) = (
        style_of(d),
        d.choose((2, 2), (3, 2)),
        d.choose((4, 4), (2, 3)),
    )
    width, way = style.width, d.choose(*["plain"] * 5, "padded", "remainder", "dynamic")
    d.lengths |= {"height": rows * tall} if way == "dynamic" else {}
    height = "height" if d.lengths else rows * tall + (way == "remainder")
    image = d.input("image", ["batch", 3, height, columns * wide])
    weights = [d.normal(width, 3, tall, wide, scale=0.3), *d.choose([], [d.normal(width)])]
    pads = [tall * (way == "padded"), 0, 0, 0]
    x = d.tap(d.op("Conv", image, *weights, strides=[tall, wide], pads=pads))
    if d.chance(0.5):
        x = d.op("Transpose", d.op("Reshape", x, _shape(d, x, -1)), perm=[0, 2, 1])
    else:
        x = d.op("Reshape", d.op("Transpose", x, perm=[0, 2, 3, 1]), ints(0, -1, width))
    x = d.op("Concat", _learned(d, image, 1, width), x, axis=1)
    if way != "dynamic":
        x = d.op("Add", x, d.normal(1, 1 + (rows + (way == "padded")) * columns, width))
    x = d.norm(blocks(d, style, x), width)
    for _ in range(d.choose(1, 1, 2)):
        d.output(_rows(d, x, width, (0, 0, "slice", "pair", "mean", -1)))


def _learned(d, like, count, width):
    batch = d.op("Gather", d.op("Shape", like), ints(0))
    return d.op("Expand", d.normal(1, count, width), d.op("Concat", batch, ints(1, 1), axis=0))


def cross_attention(d):
    """A decoder's step, or pooling by a learned query. The lengths may agree by chance."""
    style, length = style_of(d), d.choose(5, 18)
    width, queries = style.width, d.choose("learned", "step", "alike", "fixed")
    source = length if queries == "fixed" else "source"
    d.lengths |= {} if queries == "fixed" else {"source": length}
    memory = d.input("memory", ["batch", source, width])
    if queries == "learned":
        x = _learned(d, memory, 1, width)
    else:
        d.lengths |= {"step": {"target": 1}, "alike": {"target": length}}.get(queries, {})
        x = d.input("x", ["batch", length if queries == "fixed" else "target", width])
    masks, hide = padding(d, source, LOWEST) if d.chance(0.5) else ([], None)
    if masks or hide:
        # Only the memory is padded, and a tap cannot say which sequence its value follows.
        d.tap_rate = 0
    memory = d.activation(d.linear(memory, width, width))
    x = d.op("Add", x, attention(d, style, d.norm(x, width), memory, masks, hide))
    d.output(d.linear(d.norm(x, width), width, 7))
