"""``passes``. Ours each run once, in the order in which they work best."""

from collections.abc import Callable
from typing import Any

from pipeline.compat.translate.data import DataConfigs
from pipeline.compat.translate.model import InputModel
from pipeline.compat.translate.quantization import layer_names, quantize_options
from pipeline.compat.translate.section import Names, Number, Section, Shapes, Sizes, Whole
from pipeline.core.options import Count
from pipeline_runtime.errors import suggestion

_VENDORS = (
    "openvino",
    "qnn",
    "qairt",
    "snpe",
    "epcontext",
    "vitis",
    "quark",
    "inc",
    "nvmodelopt",
    "aimet",
)
_SURGEONS = {
    "ReplaceAttentionMaskValue": "replace_attention_mask_value",
    "MatMulAddToGemm": "matmul_add_to_gemm",
    "DeduplicateNodes": "deduplicate_nodes",
    "InferShapes": "infer_shapes",
    "RemoveShapes": "remove_shapes",
    "RemoveInitializerFromInputs": "export",
}
_ORDER = (
    "export",
    "optimize",
    *list(_SURGEONS.values())[:-1],
    "add_metadata",
    "fix_shapes",
    "quantize",
    "float16",
    "tune_runtime",
)
_STORAGE = (
    "save_as_external_data",
    "all_tensors_to_one_file",
    "external_data_name",
    "size_threshold",
    "convert_attribute",
)
_OLDEST_OPSET, _NEWEST_OPSET = 18, 23


def translate_passes(top: Section, model: InputModel, configs: DataConfigs) -> str | None:
    """Translate the passes, and return the name of the data config to calibrate on."""
    passes, listed = _Passes(model, configs), top.inner("passes")
    top.draft.notes += [f"{listed.path(name)}: it is null, and left out." for name in listed.nulls]
    for name, value in listed.rest().items():
        given = listed.first(name, value) if isinstance(value, list) and value else value
        passes.add(Section(given, listed.path(name), top.draft, nested="config"))
    chosen = ((name, passes.native[name]) for name in _ORDER if name in passes.native)
    top.draft.recipe["passes"] = [{name: options} if options else name for name, options in chosen]
    return passes.calibration


class _Passes:
    def __init__(self, model: InputModel, configs: DataConfigs) -> None:
        self._model, self._configs = model, configs
        self.native: dict[str, dict[str, Any]] = {"export": {}}
        self.calibration: str | None = None

    def add(self, section: Section) -> None:
        known: dict[str, Callable[[Section], object]] = {
            "OnnxConversion": self._conversion,
            "OrtTransformersOptimization": self._transformers,
            "OnnxPeepholeOptimizer": self._peephole,
            "OnnxQuantizationPreprocess": self._peephole,
            "GraphSurgeries": self._surgeries,
            "AddOliveMetadata": self._metadata,
            "DynamicToFixedShape": self._fixed_shape,
            "OnnxFloatToFloat16": self._float16,
            "OnnxQuantization": self._quantization,
            "OnnxStaticQuantization": self._quantization,
            "OnnxDynamicQuantization": lambda section: self._quantization(section, "dynamic"),
            "OrtSessionParamsTuning": self._tuning,
        }
        kind = section.require("type", str)
        if kind.lower().startswith(_VENDORS):
            self._vendors(section, kind)
            return
        translate = next((f for name, f in known.items() if name.lower() == kind.lower()), None)
        if translate is None:
            raise section.refusal("type", f"{kind} is not supported. {suggestion(kind, known)}")
        translate(section)
        section.idle(*_STORAGE, "disable_search", "clean_run_cache", "host")
        section.finish()

    def _use(self, name: str, **options: Any) -> dict[str, Any]:
        """Add one of our passes. Where several of Olive's become one, their options add up."""
        chosen = self.native.setdefault(name, {})
        for key, value in options.items():
            if isinstance(value, dict):
                value = chosen.get(key, {}) | value
            elif isinstance(value, list):
                value = list(dict.fromkeys([*chosen.get(key, []), *value]))
            if value not in (None, [], {}):
                chosen[key] = value
        return chosen

    def _vendors(self, section: Section, kind: str) -> None:
        what = f"the vendor's pass {kind}"
        if "quantization" not in kind.lower() or "quantize" in self.native:
            section.leave_out("type", what)
            return
        section.leave_out("type", what, "Our int8 pass takes its place, without its options")
        self.calibration = self._configs.name_in(section)
        self._use("optimize")
        self._use("quantize", mode=None if self.calibration else "dynamic")

    def _conversion(self, section: Section) -> None:
        if opset := section.take("target_opset", Count):
            possible = min(max(opset, _OLDEST_OPSET), _NEWEST_OPSET)
            self._use("export", opset=possible)
            if possible != opset:
                section.note(
                    "target_opset",
                    f"the export uses opset {possible}, as "
                    f"PyTorch's exporter does not write {opset}.",
                )
        halves = {"float32": False, "torch.float32": False, "float16": True, "torch.float16": True}
        if section.choice("torch_dtype", halves):
            self._use("float16", keep_io_types=False)
        if section.take("dynamic", bool) is False:
            if not self._model.shapes:
                raise section.refusal("dynamic", "fixed shapes need io_config.input_shapes")
            self._use("fix_shapes", inputs=self._model.shapes)
        section.idle("use_dynamo_exporter", "device", "optimize", "parallel_jobs")
        for key in ("merge_adapter_weights", "save_metadata_for_token_generation"):
            section.only(key, False)

    def _transformers(self, section: Section) -> None:
        fusions = section.inner("optimization_options")
        switches = {"enable_attention": "fuse_attention", "enable_packed_qkv": "merge_projections"}
        skipped = [ours for key, ours in switches.items() if not fusions.take(key, bool, True)]
        self._use("optimize", skip=skipped)
        fusions.only("enable_gelu_approximation", False)
        # ONNX Runtime makes the other fusions as it loads the model.
        section.draft.idle += fusions.rest()
        if section.take("float16", bool):
            self._to_float16(section, "force_fp32_ops", "force_fp32_nodes", keeps_io_types=None)
        section.idle("model_type", "num_heads", "num_key_value_heads", "hidden_size", "opt_level")
        section.idle("use_gpu", "keep_io_types", "force_fp32_ops", "force_fp32_nodes")
        for key in ("only_onnxruntime", "use_gqa", "input_int32"):
            section.only(key, False)

    def _peephole(self, section: Section) -> None:
        self._use("optimize")
        section.idle("onnxscript_optimize", "onnxoptimizer_optimize", "fuse_reshape_operations")
        section.idle("fix_com_microsoft_opset", "cast_chain_elimination")
        section.idle("skip_optimization", "skip_onnx_shape", "skip_symbolic_shape")

    def _surgeries(self, section: Section) -> None:
        for surgery in section.items("surgeries"):
            name = surgery.choice("surgeon", _SURGEONS) or surgery.require("surgeon")
            keys = ("threshold", "replacement") if name == "replace_attention_mask_value" else ()
            self._use(name, **{key: surgery.take(key, Number) for key in keys})
            surgery.finish()
            section.draft.use_built_in_hooks()
            if name == "matmul_add_to_gemm":
                section.draft.notes.append(
                    f"{surgery.where}: only products of two matrices become Gemm."
                )

    def _metadata(self, section: Section) -> None:
        section.draft.use_built_in_hooks()
        entries = section.take("custom_metadata", dict)
        self._use(
            "add_metadata", graph_name=section.require("graph_name", str), custom_metadata=entries
        )
        section.idle("add_optimization_info")

    def _fixed_shape(self, section: Section) -> None:
        axes = _pairs(section, "dim_param", "dim_value", Sizes)
        inputs = _pairs(section, "input_name", "input_shape", Shapes)
        if bool(axes) == bool(inputs):
            raise section.refusal(
                "dim_param", "give either dim_param and dim_value, or input_name and input_shape"
            )
        if not self._model.is_onnx:
            for name in [name for name in axes if name in ("num_channels", "height", "width")]:
                section.draft.notes.append(f"{section.where}: the export fixes {name} by itself.")
                del axes[name]
            axes = {self._model.axes.get(name, name): size for name, size in axes.items()}
        if axes or inputs:
            self._use("fix_shapes", axes=axes, inputs=inputs)

    def _float16(self, section: Section) -> None:
        self._to_float16(section, "op_block_list", "node_block_list", keeps_io_types=False)
        section.idle("min_positive_val", "max_finite_val", "use_symbolic_shape_infer")

    def _to_float16(
        self, section: Section, operators: str, nodes: str, keeps_io_types: bool | None
    ) -> None:
        """Translate a float16 pass. ``keeps_io_types`` is Olive's default, where it is not ours."""
        layers = layer_names(section.take(nodes, Names, []), self._model)
        kept = section.take(operators, Names, []) + layers
        keeps_io_types = section.take("keep_io_types", bool, keeps_io_types)
        self._use("float16", keep_io_types=keeps_io_types, keep_float=kept)

    def _quantization(self, section: Section, mode: str | None = None) -> None:
        if "quantize" in self.native:
            raise section.refusal("type", "a model can be quantized only once")
        options = self._use("quantize", **quantize_options(section, mode, self._model))
        config = self._configs.name_in(section)
        if options.get("mode") != "dynamic" and config is None:
            raise section.refusal("data_config", "static quantization needs data to calibrate on")
        self.calibration = config
        if section.take("quant_preprocess", bool, True):
            self._use("optimize")

    def _tuning(self, section: Section) -> None:
        self._use("tune_runtime")
        section.idle("data_config", "io_bind", "device", "providers_list", "enable_profiling")
        if cores := section.take("cpu_cores", Whole):
            section.draft.recipe["threads"] = cores
        for key in ("enable_cuda_graph", "trt_fp16_enable", "force_evaluate_other_eps"):
            section.only(key, False)


def _pairs(section: Section, names_key: str, values_key: str, kind: Any) -> dict[str, Any]:
    names, values = section.take(names_key, Names, []), section.take(values_key, kind, [])
    if len(names) != len(values):
        raise section.refusal(values_key, f"there must be one for each of {names_key}")
    return dict(zip(names, values, strict=True))
