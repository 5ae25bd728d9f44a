"""What must hold for any graph, checked on seeded random ones."""

import os
import subprocess
import sys
from collections import Counter
from copy import copy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache
from pipeline.core.fingerprint import digest
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.graph.probe import relative_error
from pipeline.passes import optimize
from pipeline.passes.optimize.apply import Rewriter
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.apply import quantize
from pipeline_runtime.batching import Batch, batch_size
from tests.generated import FAMILIES, generated
from tests.graphs import as_proto, snr_db

# Few and small, but every rewrite applies and declines among them. A test below holds that.
QUICK = [31, 59, 66, 75, 1, 50, 4, 55, 62, 48, 56, 130]
# No family has their patterns, so they apply and decline on graphs that were written for them.
NOT_GENERATED = {"frame_product", "global_pooling", "layer_scale", "share_cache", "unflatten"}
NOT_GENERATED |= {"broadcast_mask", "rms_norm", "mask_lengths", "embed_norm", "more_logits"}
REWRITES = tuple(rewrite for rewrite in optimize.REWRITES if not rewrite.changes_cache)
BEFORE_QUANTIZING = tuple(rewrite for rewrite in REWRITES if not rewrite.is_fusion)
EVERY = list(dict.fromkeys([*QUICK, *range(60)]))
SEEDS = [pytest.param(seed, marks=[] if seed in QUICK else pytest.mark.slow) for seed in EVERY]
# Batch sizes and lengthenings that the optimizer's probes do not have.
UNPROBED = ((2, 3), (5, 7))
FORMS = [
    {},
    {"mode": "static"},
    {"mode": "dynamic"},
    {"target": "tensorrt"},
    {"target": "cuda"},
    {"activation_type": "uint16"},
    {"target": "cuda", "mode": "dynamic"},
    {"symmetric": True, "weight_type": "uint8", "calibration": "percentile"},
    {"activation_type": "int8", "per_channel": False, "reduce_range": True},
    {"operators": ["Gemm", "Gather", "Conv"]},
]
# For each seed's three forms, the signal-to-noise ratio of the worst output, as measured and
# rounded down. A form that leaves the whole graph in float has 99.
MARGIN_DB = 1
# fmt: off
MEASURED_DB = {
    0: (38, 35, 30), 1: (36, 45, 31), 2: (45, 47, 44), 3: (35, 41, 32), 4: (37, 99, 40),
    5: (41, 46, 41), 6: (43, 52, 30), 7: (40, 38, 99), 8: (28, 28, 99), 9: (36, 31, 41),
    10: (43, 44, 99), 11: (40, 40, 36), 12: (34, 48, 34), 13: (34, 34, 30), 14: (37, 99, 43),
    15: (35, 40, 31), 16: (39, 33, 99), 17: (40, 25, 40), 18: (38, 34, 48), 19: (45, 42, 54),
    20: (29, 27, 26), 21: (32, 38, 32), 22: (41, 38, 35), 23: (37, 45, 41), 24: (36, 43, 36),
    25: (41, 34, 99), 26: (31, 31, 99), 27: (23, 23, 41), 28: (40, 41, 44), 29: (36, 37, 32),
    30: (38, 48, 33), 31: (34, 33, 37), 32: (28, 99, 29), 33: (39, 41, 44), 34: (40, 42, 35),
    35: (34, 32, 48), 36: (25, 25, 26), 37: (40, 34, 57), 38: (22, 33, 99), 39: (48, 47, 44),
    40: (42, 99, 39), 41: (37, 34, 29), 42: (39, 50, 42), 43: (38, 50, 27), 44: (38, 39, 41),
    45: (30, 30, 32), 46: (40, 40, 47), 47: (35, 40, 52), 48: (40, 39, 41), 49: (36, 32, 30),
    50: (29, 41, 31), 51: (35, 99, 33), 52: (43, 43, 37), 53: (36, 47, 38), 54: (36, 41, 34),
    55: (41, 49, 31), 56: (37, 39, 99), 57: (33, 28, 43), 58: (42, 37, 41), 59: (30, 33, 46),
    62: (18, 17, 17), 66: (39, 38, 48), 75: (32, 33, 28), 130: (48, 45, 99),
}
# fmt: on


def interface(model):
    def described(value):
        tensor = value.type.tensor_type
        return value.name, tensor.elem_type, len(tensor.shape.dim)

    return list(model.graph.input), list(map(described, model.graph.output))


def assert_is_sound(case, model):
    onnx.checker.check_model(model, full_check=True)
    assert interface(model) == interface(case.model)


@cache
def probed(seed):
    case = generated(seed)
    return Rewriter(ir.from_proto(copy(case.model)), case.sample_shapes)


@cache
def rewritten(seed, rewrites=REWRITES):
    rewriter = copy(probed(seed))
    return [vars(rewriter.attempt(rewrite)) for rewrite in rewrites], as_proto(rewriter.model)


@pytest.mark.parametrize("seed", SEEDS)
def test_rewrites_keep_the_outputs_alone_and_together(seed):
    case = generated(seed)
    inputs = [case.batches(*size, seed=3) for size in UNPROBED]
    expected = [case.outputs(case.model, x) for x in inputs]
    for records, model in [*(rewritten(seed, (alone,)) for alone in REWRITES), rewritten(seed)]:
        for record in records:
            # The optimizer undoes a rewrite that changes the outputs, which would hide its bug.
            for reason in record["declined"]:
                is_excused = record["name"] in case.undoable and "changed the outputs" in reason
                assert is_excused or not reason.startswith("undone"), record
        if any(record["applied"] for record in records):
            assert_is_sound(case, model)
            for x, y in zip(inputs, expected, strict=True):
                assert relative_error(y, case.outputs(model, x)) < 1e-4, records


def test_every_rewrite_applies_to_some_graphs_and_declines_others():
    applied, declined = Counter(), Counter()
    for seed in QUICK:
        for record in rewritten(seed)[0]:
            applied[record["name"]] += record["applied"]
            declined[record["name"]] += len(record["declined"])
    names = {rewrite.name for rewrite in REWRITES} - NOT_GENERATED
    assert set(+applied) >= names
    # A fusion passes over what does not match, which its own tests show.
    assert set(+declined) >= names & {rewrite.name for rewrite in BEFORE_QUANTIZING} - {"fold"}


def quantized(case, source, options):
    """Convolutions see one sample at a time; linear layers need 512 rows to be smoothed."""
    is_flat = all(len(shape) < 2 for shape in case.sample_shapes.values())
    size = 260 if is_flat and not case.fixed_batch and not case.lengths else 32
    with TemporaryDirectory() as name:
        folder, target = Path(name), Path(name, "int8.onnx")
        onnx.save(source, folder / "model.onnx")
        batches = (x for longer_by in (0, 2) for x in case.batches(size, longer_by, seed=1))
        write_batches(folder, (Batch(arrays, [None] * batch_size(arrays)) for arrays in batches))
        data = None if options.get("mode") == "dynamic" else Data(Store(folder))
        quantize(Artifact("fp32", folder), Quantize(**options), data, Cache(folder), target)
        return onnx.load(target)


@pytest.mark.parametrize("seed", SEEDS)
def test_quantized_graphs_load_and_stay_close(seed):
    """The default form of the optimized graph, and two others in turn, with and without that."""
    case, optimized = generated(seed), rewritten(seed, BEFORE_QUANTIZING)[1]
    inputs, turn = case.batches(24, 1, seed=2), 2 * EVERY.index(seed)
    expected = case.outputs(case.model, inputs)
    others = [FORMS[1 + (turn + step) % (len(FORMS) - 1)] for step in range(2)]
    for source, options, measured_db in zip(
        (optimized, optimized, case.model), (FORMS[0], *others), MEASURED_DB[seed], strict=True
    ):
        model = quantized(case, source, options)
        assert_is_sound(case, model)
        for name, actual in case.outputs(model, inputs).items():
            assert actual.shape == expected[name].shape
            if not np.array_equal(actual, expected[name]):
                assert snr_db(expected[name], actual) > measured_db - MARGIN_DB, (options, name)


def model_digests():
    seeds = QUICK[:7]
    assert len({seed % len(FAMILIES) for seed in seeds}) == len(FAMILIES)
    models = (
        quantized(generated(seed), rewritten(seed, BEFORE_QUANTIZING)[1], {}) for seed in seeds
    )
    return " ".join(digest(model.SerializeToString().hex()) for model in models)


@pytest.mark.slow
def test_another_process_gives_the_same_bytes():
    """Its strings hash differently and its objects lie elsewhere, so its sets have other orders."""
    seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    other = subprocess.run(
        [sys.executable, "-c", f"import {__name__} as m; print(m.model_digests())"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "PYTHONHASHSEED": seed},
        capture_output=True,
        text=True,
        check=True,
    )
    assert other.stdout.splitlines()[-1] == model_digests()
