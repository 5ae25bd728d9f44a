"""The mutation suite for models that generate: no damaged one passes, and no sound one fails."""

import json

import numpy as np
import pytest

from tests import speech
from tests.generating import END, Generating
from tests.reading import ID, Reading
from tests.whisper import Whisper

# ``y`` is the sound output. ``is_late`` holds only once the cache has been used.
LOGITS = {
    "negate": "z = Neg(y)",
    "scale": "z = Add(y, y)",
    "shift": "z = Add(y, every_other)",
    "permute": "z = Gather<axis=-1>(y, rolled)",
    "ban a token": "z = Add(y, banned)",
    "end early": "z = Add(y, ending)",
    "late tokens": "wrong = Neg(y)  z = Where(is_late, wrong, y)",
    "NaN on late tokens": "wrong = Add(y, nan)  z = Where(is_late, wrong, y)",
}
DAMAGE = """
import numpy as np, onnx
from pipeline import Registry

@Registry.register_pass
def damage(model, output, text, where=""):
    graph = model.graph
    names = [x.name for x in graph.output if x.name.endswith(output)]
    width = graph.output[0].type.tensor_type.shape.dim[-1].dim_value
    is_merged = any(x.name == "past_length" for x in graph.input)
    seen = "Add(past_length, eight)" if is_merged else "Shape<start=1>(attention_mask)"
    if where:
        lengths = {
            "fed": "Shape<start=1>(input_ids)",
            "total": "Add(past_length, fed)" if is_merged else "Shape<start=1>(attention_mask)",
            "source": "Shape<start=1>(encoder_attention_mask)" if is_merged else "Identity(fed)",
        }
        used = [f"{k} = {x}" for k, x in lengths.items() if k == "fed" or k in where]
        text = text.replace("z =", "wrong =")
        text = f"{'  '.join(used)}  {where}  {text}  z = Where(is_wrong, wrong, y)"
    text = f"seen = {seen}  is_late = Greater(seen, nine)  " * ("is_late" in text) + text
    tokens = np.arange(width)
    constants = {
        "every_other": 4 * (tokens % 2), "banned": -99 * (tokens % 9 == 0), "nan": np.nan,
        "ending": 99 * (tokens == END), "most": 0.8, "many": 50,
    }
    constants = {k: np.float32(x) for k, x in constants.items()}
    constants |= {"rolled": np.roll(tokens, 1), "eight": np.array([8]), "nine": np.array([9])}
    constants |= {f"n{n}": np.array([n]) for n in (1, 40, 99, 300, 400, 600, 1000)}
    for name in names:
        own = {x.name: x.name for x in graph.input} | {"z": name}
        for node in graph.node:
            for values in (node.input, node.output):
                values[:] = [f"{name}/y" if x == name else x for x in values]
        for node in onnx.parser.parse_graph(f"g () => () {{ {text} }}").node:
            for values in (node.input, node.output):
                values[:] = [own.get(x, f"{name}/{x}") for x in values]
            graph.node.append(node)
        arrays = (onnx.numpy_helper.from_array(x, f"{name}/{k}") for k, x in constants.items())
        graph.initializer.extend(arrays)
"""
DAMAGES = {name: ("logits", text) for name, text in LOGITS.items()}
# The toy language needs little context, so the values must grow to matter.
DAMAGES["the cache"] = ".value", "z = Add(y, y)"
DAMAGES["the encoder"] = "last_hidden_state", "z = Abs(y)"

# ``fed`` counts the tokens of one call, ``total`` adds the cache's, and ``source`` the encoder's.
IS_ONE = "is_one = Equal(fed, n1)"
PLACES = {
    "prompts over 40": "is_wrong = Greater(fed, n40)",
    "prompts over 1000": "is_wrong = Greater(fed, n1000)",
    "sources over 40": "is_wrong = Greater(source, n40)",
    "sources over 1000": "is_wrong = Greater(source, n1000)",
    "positions over 300": "is_wrong = Greater(total, n300)",
    "decoding over 1000": f"{IS_ONE}  far = Greater(total, n1000)  is_wrong = And(is_one, far)",
    "late positions of long sources": (
        "a = Greater(total, n300)  b = Greater(source, n600)  is_wrong = And(a, b)"
    ),
    "300 to 400": "a = Greater(total, n300)  b = Less(total, n400)  is_wrong = And(a, b)",
}
LONG = {f"negate {name}": ("logits", LOGITS["negate"], where) for name, where in PLACES.items()}
for name in ("scale", "shift", "ban a token", "end early"):
    for place in ("prompts over 40", "sources over 40", "positions over 300"):
        LONG[f"{name} {place}"] = "logits", LOGITS[name], PLACES[place]
LONG["a little"] = "logits", "z = Mul(y, most)", PLACES["positions over 300"]
LONG["NaN"] = "logits", "z = Add(y, nan)", PLACES["decoding over 1000"]
# The toy language needs so little context that smaller damage to the cache does no harm.
LONG["the cache of prompts"] = ".value", "z = Add(y, many)", "is_wrong = Greater(fed, n600)"
LONG["the encoder's sources"] = "last_hidden_state", "z = Neg(y)", "is_wrong = Greater(fed, n600)"
# A table of 600 rows, which the length of the text indexes.
CRASH = "ones = ConstantOfShape(n600)  row = Gather(ones, total)  z = Add(y, row)"
LONG["a crash"] = "logits", CRASH, PLACES["positions over 300"]


@pytest.mark.slow
@pytest.mark.parametrize("labels", ["auto", "none"])
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_damage_beyond_the_datas_lengths_never_passes(kind, labels, tmp_path):
    model = Generating(tmp_path, kind, steps=150, max_position_embeddings=1024)
    (script := tmp_path / "damage.py").write_text(f"END = {END}\n{DAMAGE}")

    def verdict(*passes):
        data = {"labels": labels} | ({"max_length": 24} if kind == "llama" else {})
        return model.run(data, passes=["quantize", *passes], user_script=str(script)).verdict

    assert verdict() == "pass"
    verdicts = {
        name: verdict({"damage": {"output": output, "text": text, "where": where}})
        for name, (output, text, where) in LONG.items()
        if ("sources" if kind == "llama" else "prompts") not in name
    }
    assert [name for name, said in verdicts.items() if said != "fail"] == []


@pytest.mark.slow
def test_a_long_transcript_is_judged_with_long_speech(tmp_path):
    Whisper(tmp_path, positions=448)
    (script := tmp_path / "damage.py").write_text(f"END = {END}\n{DAMAGE}")

    def long_texts(*passes):
        passes = ["optimize", {"reduce_tokens": {"pool": 2}}, *passes]
        recipe = {"passes": passes, "user_script": str(script), "generation": {"max_new_tokens": 9}}
        report = speech.run(tmp_path, tmp_path / "model", tmp_path / "data", **recipe)
        return next(goal for goal in report.goals if goal.where == "long texts")

    # Only a recording without silence keeps all 100 tokens.
    where = "heard = Shape<start=1, end=2>(encoder_hidden_states)  is_full = Greater(heard, n99)"
    where += "  far = Greater(total, n300)  is_wrong = And(is_full, far)"
    damaged = long_texts({"damage": {"output": "logits", "text": LOGITS["negate"], "where": where}})
    assert (long_texts().verdict, damaged.verdict) == ("pass", "fail")
    assert "positions 226 to 448" in damaged.summary


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_damage_never_passes_and_soundness_never_fails(kind, tmp_path):
    model, has_encoder = Generating(tmp_path, kind, steps=150), kind != "llama"
    (script := tmp_path / "damage.py").write_text(f"END = {END}\n{DAMAGE}")

    def verdict(labels, *passes):
        data = {"labels": labels}
        return model.run(data, passes=list(passes), user_script=str(script)).verdict

    for labels in ("auto", "none"):
        assert verdict(labels, "export") == "pass"
        for options in ({}, {"mode": "dynamic"}):
            assert verdict(labels, "optimize", {"quantize": options}) != "fail"
        # Without optimize, so that each step reads the cache that the last one returned.
        verdicts = {
            name: verdict(labels, "quantize", {"damage": {"output": output, "text": text}})
            for name, (output, text) in DAMAGES.items()
            if has_encoder or name != "the encoder"
        }
        assert [name for name, said in verdicts.items() if said != "fail"] == []


@pytest.mark.slow
def test_a_damaged_reader_of_images_never_passes(tmp_path):
    model = Reading(tmp_path, steps=120, positions=64, samples=40)
    cases = np.arange(len(ID))
    cases[[ID["a"], ID["A"]]] = ID["A"], ID["a"]
    (script := tmp_path / "damage.py").write_text(f"END = {ID['</s>']}\n{DAMAGE}")
    damages = {name: (*x, "") for name, x in DAMAGES.items()}
    # CER itself sees neither of these.
    swap = f"cases = Constant<value_ints={cases.tolist()}>()  z = Gather<axis=-1>(y, cases)"
    damages["letter case"] = "logits", swap, ""
    damages["late positions"] = "logits", LOGITS["negate"], "is_wrong = Greater(total, n40)"

    def verdict(labels, *passes):
        # Forty samples could not prove one point, whatever the model.
        goals = {"max_drop": 15} if labels == "auto" else {"min_agreement": 0.9}
        recipe = {"passes": ["quantize", *passes], "user_script": str(script), "goals": goals}
        return model.run({"labels": labels}, **recipe).verdict

    for labels in ("auto", "none"):
        assert verdict(labels) == "pass"
        verdicts = {
            name: verdict(labels, {"damage": {"output": output, "text": text, "where": where}})
            for name, (output, text, where) in damages.items()
        }
        assert [name for name, said in verdicts.items() if said != "fail"] == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_a_model_that_generates_is_offered_passes_that_were_tried(kind, tmp_path):
    model = Generating(tmp_path, kind)
    passes = ["optimize", {"quantize": {"bits": 4}}]
    coarse, fine = (model.run(passes=x) for x in (passes, ["optimize", "quantize"]))
    errors = [report.stages[-1].metrics["kl"].value for report in (coarse, fine)]
    goals = {"max_drop": 100, "limits": [{"metric": "kl", "max": (errors[0] * errors[1]) ** 0.5}]}
    diagnosis = model.run(passes=passes, goals=goals, report={}).diagnosis
    pasted = json.loads(f"{{{diagnosis.passes_to_paste}}}")
    assert pasted == {"passes": ["export", "optimize", "quantize"]}
    assert "misses no accuracy goal" in diagnosis.summary
    assert not model.run(**pasted, goals=goals).missed_goals
