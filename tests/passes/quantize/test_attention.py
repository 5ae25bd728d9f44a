import numpy as np
import pytest

from tests.graphs import graph, normal, operators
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
