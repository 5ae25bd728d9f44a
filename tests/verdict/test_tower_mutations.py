"""The mutation suite for two towers: damage to either never passes, and a sound model does."""

import pytest

from tests.towers import trials  # noqa: F401

# ``y`` is a tower's sound vector, and ``z`` the damaged one.
_ON_SOME = "wrong = {}  z = Where(is_hit, wrong, y)"
_ROLLED = "Gather<axis=-1>(y, rolled)"
_RARE = {
    "image_embeds": "flat = Flatten(pixel_values)  mean = ReduceMean(flat, one)"
    "  is_hit = Greater(mean, bright)",
    # A text that reaches the last position.
    "text_embeds": "is_word = Greater(input_ids, one)  words = Cast<to=7>(is_word)"
    "  count = ReduceSum(words, one)  is_hit = Greater(count, long)",
}
DAMAGES = {
    "negate": "z = Neg(y)",
    "scale": "z = Add(y, y)",
    "shift": "z = Add(y, spread)",
    "permute": f"z = {_ROLLED}",
    "zero a channel": "z = Mul(y, all_but_one)",
    "rare inputs": "{rare}  " + _ON_SOME.format(_ROLLED),
    "NaN on rare inputs": "{rare}  " + _ON_SOME.format("Add(y, nan)"),
}
SCRIPT = """
import numpy as np
from benchmarks.mutations.damage import append
from pipeline import Registry

@Registry.register_pass
def damage(model, texts):
    if (output := model.graph.output[0].name) in texts:
        floats = {"spread": 0.15, "nan": np.nan, "bright": 0.5, "all_but_one": np.arange(32) > 0}
        constants = {name: np.float32(x) for name, x in floats.items()}
        constants |= {"rolled": np.roll(np.arange(32), 1), "one": np.array([1])}
        constants |= {"long": np.array(61)}
        append(model.graph, output, texts[output] + "  result = Identity(z)", constants)
"""
TOWERS = {"images": ["image_embeds"], "texts": ["text_embeds"], "both": [*_RARE]}
SLOW = [("siglip", "classes", "images"), ("siglip", "none", "images"), ("siglip", "none", "both")]
SLOW += [("siglip", "classes", "texts"), ("clip", "none", "texts")]
SLOW += [("clip", "captions", "images"), ("clip", "captions", "texts")]
RUNS = [("siglip", "none", "texts"), *(pytest.param(*run, marks=pytest.mark.slow) for run in SLOW)]


@pytest.mark.parametrize(("kind", "data", "towers"), RUNS)
def test_damage_never_passes_and_soundness_does(trials, kind, data, towers, tmp_path):  # noqa: F811
    (script := tmp_path / "damage.py").write_text(SCRIPT)
    source = trials.captions if data == "captions" else trials.classes
    settings = {"user_script": str(script), "report.gallery": 0}
    settings |= {"data.labels": "none"} if data == "none" else {"goals.max_drop": 3}

    def judged(text):
        texts = {name: text.replace("{rare}", _RARE[name]) for name in TOWERS[towers]}
        passes = ["optimize", "quantize", {"damage": {"texts": texts}}]
        return trials.run(kind, source, tmp_path / "out", passes=passes, **settings).verdict

    assert judged("z = Identity(y)") == "pass"
    # Both towers negated or permuted alike still match each other, and no stored vector.
    assert [how for how, text in DAMAGES.items() if judged(text) == "pass"] == []
