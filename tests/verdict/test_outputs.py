"""What each output is taken for, and the damage that its measure sees."""

import re

import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.evaluate.output_error import OutputRows, View, output_error
from tests.graphs import ints, normal
from tests.judging import INPUTS, WEIGHTS, Judged

F = np.float32


def roles(report):
    return [output.role for output in report.outputs]


def test_an_inverted_probability_fails_with_labels_and_without(tmp_path):
    model = Judged(tmp_path, "float[n, 1] y", "a = MatMul(x, one)  y = Sigmoid(a)", whole=F(1))
    labels = (INPUTS @ WEIGHTS["one"] > 0).ravel().astype(int)
    inverted = "a = MatMul(x, one)  p = Sigmoid(a)  y = Sub(whole, p)"
    assert model.run(inverted).verdict == "fail"
    report = model.run(inverted, labels)
    assert (report.goals[0].name, report.goals[0].verdict) == ("max_drop", "fail")
    assert (roles(report), report.stages[0].metrics["auc"].value) == (["probabilities"], 1)


def test_a_sound_regressor_passes_and_its_signs_do_not(tmp_path):
    model = Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)")
    report = model.run(passes=["quantize"], size=100)
    assert (report.verdict, report.task, roles(report)) == ("pass", "regression", ["values"])
    assert model.run("a = MatMul(x, one)  y = Sign(a)").verdict == "fail"


def test_every_output_is_listed_and_the_worst_decides(tmp_path):
    sound = "logits = MatMul(x, four)  best = ArgMax<axis=1>(logits)  a = MatMul(x, wide)"
    outputs = "float[n, 4] logits, int64[n, 1] best, float[n, 48] embedding, float[n, 48] other"
    model = Judged(tmp_path, outputs, f"{sound}  embedding = Tanh(a)  other = Abs(a)")
    labels = (INPUTS @ WEIGHTS["four"]).argmax(1)
    report = model.run(f"{sound}  embedding = Tanh(a)  other = Log(a)", labels, report={})
    assert roles(report) == ["class_scores", "label", "embedding", "unknown"]
    assert [output.goal.verdict for output in report.outputs] == ["pass", "pass", "pass", "fail"]
    assert report.summary.startswith("Output 'other' is NaN or infinite")
    assert report.diagnosis.cause == "swap"
    assert "| best | label | 100.0% the same | pass |" in (tmp_path / "out/report.md").read_text()
    assert "class scores" in (tmp_path / "out/report.html").read_text()


def test_the_recipe_states_a_role(tmp_path):
    model = Judged(tmp_path, "float[n, 4] y", "y = MatMul(x, four)", five=F(5))
    moved = "a = MatMul(x, four)  y = Add(a, five)"
    assert model.run(moved).verdict == "fail"
    assert model.run(moved, outputs={"y": "class_scores"}).verdict == "pass"
    with pytest.raises(PipelineError, match="outputs: the model has no output 'why'"):
        model.run(outputs={"why": "values"})


def test_an_embedding_of_images_is_not_taken_for_class_scores(tmp_path):
    body = "f = Flatten(x)  a = MatMul(f, wide)  y = LayerNormalization(a, gain)"
    model = Judged(tmp_path, "float[n, 48] y", body, "float[n, 1, 4, 4] x", gain=np.ones(48, F))
    report = model.run(rows=INPUTS.reshape(-1, 1, 4, 4), passes=["quantize"])
    assert (report.verdict, roles(report)) == ("pass", ["embedding"])
    assert report.stages[-1].metrics.keys() == {"cosine", "snr_db"}


def test_a_rare_label_that_is_lost_fails(tmp_path):
    body = "a = MatMul(x, four)  b = Add(a, {})  y = ArgMax<axis=1, keepdims=0>(b)"
    rare, never = (np.array([bias, 0, 0, 0], F) for bias in (-7, -99))
    model = Judged(tmp_path, "int64[n] y", body.format("rare"), rare=rare, never=never)
    report = model.run(body.format("never"), goals={"min_agreement": 80})
    assert report.outputs[0].agreement.low > 0.8
    assert (report.verdict, "gives 0 in 0 places" in report.summary) == ("fail", True)


@pytest.mark.parametrize(
    ("swapped", "verdict", "words"),
    [
        ("Concat<axis=1>(y, a)", "inconclusive", "was not judged: its shape is not always"),
        ("Concat<axis=1>(y, y)", "fail", "numbers in all, and fp32's"),
    ],
)
def test_an_output_of_another_shape_is_no_pass(tmp_path, swapped, verdict, words):
    body = "y = MatMul(x, four)  a = ReduceMax(y, last)  z = {}"
    model = Judged(
        tmp_path, "float[n, 4] y, float[n, k] z", body.format("Relu(y)"), last=np.array([1])
    )
    report = model.run(body.format(swapped), size=100, data={"batch_size": 1})
    assert (report.verdict, words in report.summary) == (verdict, True)


def test_an_output_without_a_batch_axis_is_judged(tmp_path):
    body = "y = MatMul(x, four)  z = {}<keepdims=0>(y)"
    model = Judged(tmp_path, "float[n, 4] y, float z", body.format("ReduceMax"))
    singly = {"size": 100, "data": {"batch_size": 1}}
    assert model.run(**singly).verdict == "pass"
    assert model.run(body.format("ReduceMin"), **singly).verdict == "fail"


def test_detections_are_matched_whichever_query_gives_them(tmp_path):
    body = """a = MatMul(x, scores)  b = Reshape(a, by_class)  c = Add(b, {})
        logits = Gather<axis=1>(c, {})
        d = MatMul(x, places)  e = Sigmoid(d)  f = Reshape(e, by_box)
        boxes = Gather<axis=1>(f, {})"""
    constants = {
        **{"scores": 2 * normal(16, 24), "places": normal(16, 24, seed=4) / 4},
        **{"by_class": ints(-1, 6, 4), "by_box": ints(-1, 6, 4)},
        **{"usual": np.array([0, 0, 0, 8], F), "blind": np.array([-4, 0, 0, 8], F)},
        **{"same": np.arange(6), "turned": np.arange(6)[::-1].copy()},
    }
    outputs = "float[n, 6, 4] logits, float[n, 6, 4] boxes"
    model = Judged(tmp_path, outputs, body.format("usual", "same", "same"), **constants)
    report = model.run(body.format("usual", "turned", "turned"))
    assert (report.verdict, roles(report)) == ("pass", ["detections"] * 2)
    report = model.run(body.format("blind", "same", "same"))
    assert report.verdict == "fail"
    assert re.search(r"[1-9]\d* of \d+ detections were lost, and \d+ are new", report.summary)
    assert model.run(body.format("usual", "same", "turned")).verdict == "fail"


def test_a_model_near_a_default_limit_is_left_to_the_recipe(tmp_path):
    model = Judged(tmp_path, "float[n, 1] y", "y = MatMul(x, one)", gain=F(1.12))
    larger = "a = MatMul(x, one)  y = Mul(a, gain)"
    report = model.run(larger)
    assert (report.verdict, "set goals.max_output_error" in report.summary) == (
        "inconclusive",
        True,
    )
    assert model.run(larger, goals={"max_output_error": 20}).verdict == "pass"
    assert model.run(larger, goals={"max_output_error": 10}).verdict == "fail"


def test_min_cosine_keeps_its_meaning_when_it_is_set(tmp_path):
    model = Judged(
        tmp_path, "float[n, 48] y", "y = MatMul(x, wide)", some=np.float32(np.arange(48) > 0)
    )
    report = model.run("a = MatMul(x, wide)  y = Mul(a, some)", goals={"min_cosine": 99.9})
    before = INPUTS @ WEIGHTS["wide"]
    cosine = np.mean(np.linalg.norm(before[:, 1:], axis=1) / np.linalg.norm(before, axis=1))
    assert (report.goals[0].name, report.goals[0].verdict) == ("min_cosine", "fail")
    assert report.goals[0].measured.value == pytest.approx(cosine, abs=1e-3)


def error_of(expected, actual):
    rows = OutputRows(expected[:, None], actual[:, None], np.ones((len(expected), 1), bool))
    return output_error(lambda: [rows], View())


def test_neither_an_offset_nor_a_scale_nor_one_number_hides_an_error():
    values, noise = (normal(500, 6, seed=seed).astype(float) for seed in (1, 2))
    assert error_of(values, values + 0.3 * noise).overall.value == pytest.approx(0.3, abs=0.02)
    moved = 1e-3 * values + 50
    assert error_of(moved, moved + 3e-4 * noise).overall.value == pytest.approx(0.3, abs=0.02)
    values[7, 0] = 1e9
    assert error_of(values, values + 0.3 * noise).overall.value == pytest.approx(0.3, abs=0.02)
    values[:, 0] = 1e6 * noise[:, 1]
    assert error_of(values, values + 0.3 * noise).worst_channel == pytest.approx(0.3, abs=0.04)


@pytest.mark.parametrize("fill", [-1e4, -1e9, -np.inf])
def test_a_mask_neither_hides_damage_nor_may_be_lost(tmp_path, fill):
    body = """a = MatMul(x, wide)  b = {}(a)  m = MatMul(x, other)  on = Greater(m, zero)
        y = Where(on, b, {})"""
    constants = {"other": normal(16, 48, seed=9), "zero": F(0), "fill": F(fill), "half": F(-65504)}
    model = Judged(tmp_path, "float[n, 48] y", body.format("Identity", "fill"), **constants)
    assert model.run(body.format("Identity", "half")).verdict == "pass"
    assert model.run(body.format("Neg", "fill")).verdict == "fail"
    assert model.run(body.format("Identity", "b")).verdict == "fail"


def test_the_choices_of_a_softmax_are_judged_without_labels(tmp_path):
    body = "a = MatMul(x, four)  b = Add(a, {})  y = Softmax(b)"
    model = Judged(
        tmp_path, "float[n, 4] y", body.format("none"), none=F(0), some=F([1.5, 0, 0, 0])
    )
    goal = model.run(body.format("some")).goals[0]
    assert (goal.name, goal.verdict) == ("min_agreement", "fail")


def test_log_probabilities_must_stay_so(tmp_path):
    model = Judged(tmp_path, "float[n, 4] y", "a = MatMul(x, four)  y = LogSoftmax(a)")
    assert model.run(passes=["quantize"]).verdict == "pass"
    assert model.run("y = MatMul(x, four)").verdict == "fail"


def test_a_rare_flag_that_is_raised_far_more_often_fails(tmp_path):
    body = "a = MatMul(x, one)  y = Greater(a, {})"
    rare, usual = F(np.quantile(INPUTS @ WEIGHTS["one"], [0.99, 0.96]))
    report = Judged(tmp_path, "bool[n, 1] y", body.format("rare"), rare=rare, usual=usual).run(
        body.format("usual")
    )
    assert (report.verdict, report.outputs[0].agreement.value > 0.96) == ("fail", True)


@pytest.mark.parametrize(
    ("output", "last", "role"),
    [
        ("int64[n, 10] y", "v, y = TopK(a, ten)", "ranking"),
        ("int64[n, 48] y", "b = Mul(a, many)  c = Round(b)  y = Cast<to=7>(c)", "values"),
    ],
)
def test_whole_numbers_need_not_be_labels(tmp_path, output, last, role):
    model = Judged(tmp_path, output, f"a = MatMul(x, wide)  {last}", ten=ints(10), many=F(50))
    report = model.run(passes=["quantize"])
    assert (report.verdict, roles(report)) == ("pass", [role])
    assert model.run(f"p = MatMul(x, wide)  a = Neg(p)  {last}").verdict == "fail"


@pytest.mark.parametrize("place", [0, -1])
def test_one_ruined_token_shows(place):
    expected = normal(40, 128, 8).astype(float)
    actual = expected.copy()
    actual[:, place] *= -1
    error = output_error(lambda: [OutputRows(expected, actual, np.ones((40, 128), bool))], View())
    assert error.overall.value < 0.2
    assert error.worst_channel == pytest.approx(2, abs=0.2)


def test_a_row_of_unknown_meaning_may_not_change_its_largest(tmp_path):
    body = "a = MatMul(x, wide)  y = Add(a, {})"
    model = Judged(
        tmp_path, "float[n, 48] y", body.format("none"), none=F(0), some=0.3 * normal(48)
    )
    assert model.run(body.format("some")).verdict == "inconclusive"
    assert model.run(body.format("some"), outputs={"y": "embedding"}).verdict == "pass"


def test_one_ruined_pixel_shows():
    expected = normal(40, 3, 20, 20).astype(float)
    actual = expected.copy()
    actual[:, :, 5, 5] = 0
    assert error_of(expected, actual).worst_channel > 0.9


@pytest.mark.parametrize("max_drop", [1, 100])
def test_a_large_drop_excuses_no_output(tmp_path, max_drop):
    sound = "logits = MatMul(x, wide)"
    model = Judged(tmp_path, "float[n, 48] logits", sound, noise=0.8 * normal(16, 48, seed=9))
    labels = (INPUTS @ WEIGHTS["wide"]).argmax(1)
    noisy = "w = Add(wide, noise)  logits = MatMul(x, w)"
    (output,) = model.run(noisy, labels, goals={"max_drop": max_drop}).outputs
    assert 0.76 < output.error.overall.value < 0.9 and output.goal.verdict == "fail"
