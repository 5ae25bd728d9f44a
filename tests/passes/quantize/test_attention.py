import numpy as np
import pytest

from pipeline.evaluate.profile import profile
from pipeline.graph.files import from_proto
from pipeline.graph.probe import open_session
from pipeline.passes.quantize.emit import fused
from pipeline.sessions import session_for
from tests.graphs import graph, ints, normal, operators, outputs, snr_db
from tests.quantizing import fidelity
from tests.quantizing import quantized as quantized


@pytest.mark.parametrize(
    ("tokens", "mask", "is_flash"), [(512, "", True), (200, "", False), (512, ", mask", False)]
)
def test_long_attention_without_a_mask_is_flash_attention(quantized, tokens, mask, is_flash):
    text = f"""g (float[n, {tokens}, 32] x) => (float[n, {tokens}, 32] y) {{
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        y = Attention<q_num_heads=2, kv_num_heads=2, scale=0.4>(q, k, v{mask})
    }}"""
    masks = {"mask": np.tri(tokens, dtype=bool)} if mask else {}
    source = graph(text, opset=23, wq=(32, 32), wk=(32, 32), wv=(32, 32), **masks)
    model, _ = quantized(source, [normal(1, tokens, 32)], "auto")
    assert operators(model)["MultiHeadAttention"] == is_flash
    assert fidelity(source, model, normal(2, tokens, 32, seed=2)) > 28


# A token is padding where its first channel is 0, and only the others are projected.
PACKED = """mark = Gather<axis=2>(x, first)  real = Cast<to=9>(mark)  shape = Shape(mark)
    flat = Reshape(real, all)  found = NonZero(flat)  kept = Reshape(found, all)
    ones = Cast<to=7>(flat)  count = CumSum(ones, first)  row = Sub(count, one)
    rows = Reshape(row, shape)  tokens = Flatten<axis=2>(x)  packed = Gather(tokens, kept)
    product = MatMul(packed, w)  biased = Add(product, b)  p = Gather(biased, rows)"""
PLAIN = "product = MatMul(x, w)  p = Add(product, b)"
MASK = """keys = Unsqueeze(given, middle)  length = Shape<start=1>(given)
    queries = Concat<axis=0>(length, one)  square = Expand(keys, queries)
    seen = Cast<to=9>(square)  shown = {}(seen)  hidden = Where(shown, zero, low)
    mask = Max(hidden, low)"""
PADDING = "Cast<to=9>"


def attention(before=PLAIN, mask=None, after="y = Identity(a)", w=(32, 96)):
    text = f"""g (float[n, t, 32] x{", int64[n, t] given" if mask else ""})
            => (float[n, t, 32] y) {{
        {before}  {MASK.format(mask) if mask else ""}  q, k, v = Split<axis=-1>(p, widths)
        a = Attention<q_num_heads=4, kv_num_heads=4, scale=0.3>(q, k, v{", mask" if mask else ""})
        {after}
    }}"""
    numbers = {"first": np.int64(0), "one": ints(1), "all": ints(-1), "middle": ints(1, 2)}
    numbers |= {"zero": np.float32(0), "low": np.float32(-1e30), "widths": ints(32, 32, 32)}
    return graph(text, opset=23, w=w, b=(96,), **numbers)


def batch(*lengths, seed=2):
    given = (np.arange(max(lengths)) < np.array(lengths)[:, np.newaxis]).astype(np.int64)
    return {"x": normal(*given.shape, 32, seed=seed) * given[..., None].astype("f"), "given": given}


CALIBRATION = [batch(100, 100, 100, 100, 100, 100, seed=1)]


def test_joining_an_attention_and_its_projection_changes_no_number(quantized, monkeypatch):
    source, x = attention(), normal(3, 7, 32, seed=2)
    joined, _ = quantized(source, [CALIBRATION[0]["x"]])
    monkeypatch.setattr(fused, "join_projections", lambda model: None)
    separate, _ = quantized(source, [CALIBRATION[0]["x"]])
    assert (operators(joined)["QAttention"], operators(separate)["QAttention"]) == (1, 0)
    assert not operators(joined).keys() & {"Split", "Attention", "MatMulIntegerToFloat"}
    np.testing.assert_allclose(outputs(joined, x=x)[0], outputs(separate, x=x)[0], atol=1e-6)
    assert fidelity(source, joined, x) > 32


@pytest.mark.parametrize("before", [PLAIN, PACKED], ids=["plain", "packed"])
def test_only_a_batch_without_padding_takes_the_joined_form(quantized, tmp_path, before):
    source, padded = attention(before, PADDING), batch(5, 9)
    model, _ = quantized(source, CALIBRATION)
    alone = {name: x[:1, :5] for name, x in padded.items()}
    for inputs, kernel in ((alone, "QAttention"), (padded, "Attention")):
        found = profile(session_for(model.SerializeToString(), profile_in=tmp_path), inputs)
        assert found.operators_ms.keys() & {"If", "QAttention", "Attention"} == {kernel}
        assert found.products == {"int8": 1, "fp32": 1}
        assert snr_db(outputs(source, **inputs)[0], outputs(model, **inputs)[0]) > 32
    together = outputs(model, **padded)[0][:1, :5]
    np.testing.assert_allclose(together, outputs(model, **alone)[0], atol=1e-6)


@pytest.mark.parametrize("target", ["cpu", "vnni"])
def test_the_joined_form_does_not_saturate(quantized, target):
    """It could only on an x86 CPU without VNNI."""
    source, x = attention(w=(1 + 0.01 * normal(32, 96)) / 320), 20 + normal(8, 100, 32)
    model, _ = quantized(source, [x], target=target, min_snr_db=0)
    result = open_session(from_proto(model), [], optimize=True).run({"x": x})["y"]
    assert operators(model)["QAttention"] == 1
    assert snr_db(outputs(source, x=x)[0], result) > 40


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ({"mask": "Trilu<upper=0>"}, {}),
        ({"after": "y = Add(a, v)"}, {}),
        ({}, {"mode": "dynamic"}),
        ({}, {"mode": "static"}),
    ],
    ids=["a causal mask", "values read twice", "per token", "standard operators"],
)
def test_an_attention_stays_apart_from_its_projection(quantized, parts, options):
    source = attention(**parts)
    names = [value.name for value in source.graph.input]
    calibration, inputs = ({k: x[k] for k in names} for x in (CALIBRATION[0], batch(7, 7)))
    model, _ = quantized(source, [calibration], **options)
    assert operators(model)["Attention"] == 1
    result = open_session(from_proto(model), [], optimize=True).run(inputs)["y"]
    assert snr_db(outputs(source, **inputs)[0], result) > 32
