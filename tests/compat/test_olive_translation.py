"""What Olive's options become, and which are refused."""

from pathlib import Path

import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.compat import surgeries
from pipeline.compat.components import huggingface_dataset, huggingface_pre_process
from pipeline.compat.preprocessor import are_unchanged
from pipeline.compat.recipes import load_olive
from pipeline.compat.shim import any_script
from pipeline.compat.translate import translate
from pipeline.models.find import find_model
from pipeline.recipe.load import Document
from tests.graphs import graph, normal, operators, outputs

BERT = {"type": "HfModel", "model_path": "some/bert", "task": "text-classification"}
PAIRS = {
    "name": "pairs",
    "type": "HuggingfaceContainer",
    "load_dataset_config": {"data_name": "some/pairs", "subset": "en"},
    "pre_process_data_config": {"input_cols": ["a", "b"], "max_samples": 100},
}
STATIC = {"type": "OnnxStaticQuantization", "data_config": "pairs"}


def translated(*passes, provider=None, **sections):
    listed = {f"p{index}": item for index, item in enumerate(passes)}
    recipe = {"input_model": BERT, "data_configs": [PAIRS], "passes": listed, **sections}
    draft = translate(Document(recipe), provider)
    return draft.plain_recipe(None), " ".join(draft.all_notes())


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (STATIC, ["optimize", {"quantize": {"target": "portable"}}]),
        ({**STATIC, "quant_format": "QOperator"}, ["optimize", "quantize"]),
        ({"type": "OnnxFloatToFloat16"}, [{"float16": {"keep_io_types": False}}]),
        (
            {
                "type": "OnnxConversion",
                "merge_adapter_weights": False,
                "save_metadata_for_token_generation": False,
            },
            [],
        ),
        (
            {**STATIC, "quant_preprocess": False, "per_channel": False},
            [{"quantize": {"per_channel": False, "target": "portable"}}],
        ),
        (
            {
                **STATIC,
                "quant_preprocess": False,
                "quant_format": "QDQ",
                "calibrate_method": "MinMax",
            },
            [{"quantize": {"mode": "static", "calibration": "minmax"}}],
        ),
        (
            {
                **STATIC,
                "quant_preprocess": False,
                "activation_type": "QInt16",
                "nodes_to_exclude": ["/bert/pooler/dense/Gemm"],
            },
            [
                {
                    "quantize": {
                        "mode": "static",
                        "activation_type": "int16",
                        "keep_float": ["bert.pooler.dense"],
                    }
                }
            ],
        ),
        (
            {
                "type": "onnxquantization",
                "config": {"quant_mode": "dynamic", "op_types_to_quantize": ["MatMul"]},
            },
            ["optimize", {"quantize": {"mode": "dynamic", "operators": ["MatMul"]}}],
        ),
        (
            {
                "type": "OrtTransformersOptimization",
                "float16": True,
                "keep_io_types": False,
                "optimization_options": {"enable_attention": False},
            },
            [{"optimize": {"skip": ["fuse_attention"]}}, {"float16": {"keep_io_types": False}}],
        ),
        (
            {
                "type": "DynamicToFixedShape",
                "dim_param": ["batch_size", "sequence_length"],
                "dim_value": [1, 128],
            },
            [{"fix_shapes": {"axes": {"batch": 1, "sequence": 128}}}],
        ),
        ([{"type": "OnnxPeepholeOptimizer"}, {"type": "QNNPreprocess"}], ["optimize"]),
    ],
)
def test_passes(given, expected):
    assert translated(given)[0]["passes"] == ["export", *expected]


def test_what_is_changed_or_idle_is_said():
    conversion = {"type": "OnnxConversion", "target_opset": 13, "save_as_external_data": True}
    recipe, notes = translated(
        conversion, {**STATIC, "calibrate_method": "MinMax"}, search_strategy=True
    )
    assert recipe["passes"] == [
        {"export": {"opset": 18}},
        "optimize",
        {"quantize": {"target": "portable"}},
    ]
    for name in ("target_opset", "save_as_external_data", "calibrate_method", "search_strategy"):
        assert name in notes


def test_a_vendors_quantizer_is_replaced_only_on_request():
    vendors = {"type": "OpenVINOQuantization", "data_config": "pairs", "target_device": "npu"}
    with pytest.raises(PipelineError, match=r"passes\.p0\.type: .*OpenVINOQuantization"):
        translated(vendors)
    recipe, notes = translated(vendors, provider="cpu")
    assert recipe["passes"] == ["export", "optimize", "quantize"]
    assert recipe["data"]["calibration"] == {"split": "validation", "size": 100}
    assert "OpenVINOQuantization" in notes


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"passes": {"a": {"type": "LoRA"}}}, "passes.a.type: LoRA is not supported"),
        ({"passes": {"a": {**STATIC, "precision": "int4"}}}, "passes.a.precision: 'int4'"),
        ({"passes": {"a": {**STATIC, "per_chanel": True}}}, "Did you mean 'per_channel'"),
        ({"passes": {"a": {**STATIC, "extra_options": {"SmoothQuant": True}}}}, "SmoothQuant"),
        ({"passes": {"a": {**STATIC, "data_config": "pair"}}}, "Did you mean 'pairs'"),
        ({"passes": {"a": {"type": "OnnxStaticQuantization"}}}, "needs data"),
        (
            {"passes": {"a": {"type": "GraphSurgeries", "surgeries": [{"surgeon": "RemoveQDQ"}]}}},
            "RemoveQDQ",
        ),
        ({"passes": ["OnnxConversion"]}, "passes: expected a mapping"),
        (
            {"input_model": {**BERT, "task": "text-generation"}},
            "input_model.task: 'text-generation'",
        ),
        ({"input_model": {**BERT, "adapter_path": "lora"}}, "input_model.adapter_path"),
        (
            {
                "input_model": {
                    **BERT,
                    "io_config": {"input_names": ["a"], "input_types": ["int32"]},
                }
            },
            "input_types: 'int32'",
        ),
        ({"engine": {"packaging_config": {"type": "Zipfile"}}}, "packaging_config"),
    ],
)
def test_refusals_name_the_cause_even_when_retargeting(sections, message):
    with pytest.raises(PipelineError, match=message):
        translated(provider="cpu", **sections)


@pytest.mark.parametrize(
    ("kind", "name", "goal", "value", "expected"),
    [
        ("accuracy", "accuracy", "max-degradation", 0.07, {"max_drop": 7}),
        (
            "accuracy",
            "f1",
            "percent-max-degradation",
            2,
            {"metric": "f1_score", "of": "ratio", "min": 0.98},
        ),
        (
            "latency",
            "p90",
            "percent-min-improvement",
            20,
            {"metric": "latency_p90", "of": "ratio", "max": 0.8},
        ),
        (
            "latency",
            "avg",
            "max-degradation",
            3,
            {"metric": "latency_avg", "of": "change", "max": 3},
        ),
        (
            "throughput",
            "avg",
            "min-improvement",
            5,
            {"metric": "throughput_avg", "of": "change", "min": 5},
        ),
        (
            "size_on_disk",
            "bytes",
            "threshold",
            9,
            {"metric": "size_bytes", "of": "value", "max": 9},
        ),
    ],
)
def test_goals(kind, name, goal, value, expected):
    sub_type = {"name": name, "goal": {"type": goal, "value": value}}
    metric = {"name": "m", "type": kind, "data_config": "pairs", "sub_types": [sub_type]}
    goals = translated(evaluator={"metrics": [metric]})[0]["goals"]
    assert goals == ({"limits": [expected]} if "metric" in expected else expected)


def test_a_gpu_target_is_cuda():
    target = {"type": "LocalSystem", "accelerators": [{"device": "gpu"}]}
    assert translated(target=target)[0]["providers"] == ["cuda"]
    assert "CUDAExecutionProvider" in translated(target=target, provider="cpu")[1]


def test_a_hugging_face_models_output_is_renamed(tiny_vit, tmp_path):
    model = {"type": "HfModel", "model_path": str(tiny_vit), "io_config": {"output_names": ["y"]}}
    recipe, _ = load_olive(Document({"input_model": model}), {"cache": tmp_path}, None, None, None)
    with any_script(Path(recipe.user_script)):
        renamed = find_model(recipe.model).load()
    plain = find_model(recipe.model).load()
    assert renamed.call(plain.example)["y"].equal(plain.call(plain.example)["logits"])


def test_the_built_in_components_filter_and_tokenize(tmp_path):
    from transformers import BertTokenizer

    (tmp_path / "rows.csv").write_text("a,b,kind,y\nred,blue red,keep,1\nblue,red,drop,0\n")
    options = {"data_files": str(tmp_path / "rows.csv"), "cache_dir": tmp_path}
    rows = huggingface_dataset("csv", "train", col_filters={"kind": "keep"}, **options)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "blue"]
    tokenizer = BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    ((inputs, label),) = huggingface_pre_process(
        rows, tokenizer, ["a", "b"], "y", "max_length", max_length=8
    )
    assert (inputs["input_ids"].tolist(), label) == ([2, 5, 3, 6, 5, 3, 0, 0], 1)


@pytest.mark.parametrize(
    ("given", "expected"), [([0, 0, 1], True), ([1, 1, 0], False), ([0, 1], False)]
)
def test_without_the_rows_label_counts_tell_whether_a_hook_mapped_them(given, expected):
    assert are_unchanged(given, None, [0, 0, 1], {0: 1, 1: 0}) is expected


@pytest.mark.parametrize(("shape", "gemms"), [((3, 4), 1), ((2, 3, 4), 0)])
def test_only_products_of_matrices_become_gemm(shape, gemms):
    sizes = ", ".join(map(str, shape))
    text = f"g (float[{sizes}] x) => (float[{sizes}] y) {{ a = MatMul(x, w)  y = Add(b, a) }}"
    model, x = graph(text, w=(4, 4), b=(4,)), normal(*shape)
    changed = surgeries.matmul_add_to_gemm(model)
    assert operators(changed)["Gemm"] == gemms
    assert changed.graph.output[0].name == "y"
    np.testing.assert_allclose(outputs(changed, x=x), outputs(model, x=x), atol=1e-6)


def test_a_mask_value_is_raised_and_still_masks():
    text = "g (float[1, 3] x) => (float[1, 3] y) { a = Add(x, mask)  y = Softmax(a) }"
    model, x = graph(text, mask=np.array([0, -7, -3.4e38], "f")), normal(1, 3)
    expected = outputs(model, x=x)
    changed = surgeries.replace_attention_mask_value(model)
    assert np.frombuffer(changed.graph.initializer[0].raw_data, "f").tolist() == [0, -7, -1e4]
    np.testing.assert_allclose(outputs(changed, x=x), expected, atol=1e-7)


def test_equal_nodes_are_merged_and_others_are_not():
    text = "g (float[2] x) => (float[2] y) { a = Sin(x)  b = Sin(x)  c = Sin(a)  y = Sum(a, b, c) }"
    changed = surgeries.deduplicate_nodes(graph(text))
    assert operators(changed)["Sin"] == 2
    np.testing.assert_allclose(outputs(changed, x=normal(2)), outputs(graph(text), x=normal(2)))


def test_passes_that_become_one_keep_the_options_of_both():
    def fix(name, size):
        return {"type": "DynamicToFixedShape", "dim_param": [name], "dim_value": [size]}

    def half(operator):
        return {"type": "OnnxFloatToFloat16", "op_block_list": (operator,)}

    recipe, _ = translated(
        fix("batch_size", 1), fix("sequence_length", 9), half("Add"), half("Div")
    )
    assert recipe["passes"][1:] == [
        {"fix_shapes": {"axes": {"batch": 1, "sequence": 9}}},
        {"float16": {"keep_io_types": False, "keep_float": ["Add", "Div"]}},
    ]
    assert translated(fix("height", 224))[0]["passes"] == ["export"]


def test_the_shared_cache_may_be_switched_off():
    assert translated(enable_shared_cache=False)[0] == translated()[0]
    with pytest.raises(PipelineError, match="enable_shared_cache: true is not supported"):
        translated(enable_shared_cache=True)
