"""ONNX Runtime's TensorRT provider: static, signed, symmetric QDQ."""

from pipeline.core.artifact import Precision
from pipeline.core.quant_spec import QuantSpec
from pipeline.hooks.registry import Registry
from pipeline.targets.base import Shapes, Target
from pipeline.targets.cuda import Cuda
from pipeline.targets.kernels import Kernels


@Registry.register_target("tensorrt")
class TensorRT(Target):
    aliases = ("trt",)
    execution_providers = ("TensorrtExecutionProvider", *Cuda.execution_providers)
    device = Cuda.device
    install = f"{Cuda.install} 'tensorrt-cu13<11'"
    requirements = "an NVIDIA GPU, its driver, and the CUDA, cuDNN and TensorRT libraries"
    caveat = (
        "In a quantized model TensorRT may compute any float layer in fp16, which only a run on a "
        "GPU shows. It refuses inputs beyond the shapes in the report's lines of code."
    )
    # The runtime's own rewrites would fold away the QDQ pairs that TensorRT has to see.
    optimization = "off"

    # TensorRT 10.0 does not read opset 23's Attention; it fuses the plain form itself.
    max_opset = 22
    # Shapes that depend on the data would split its engine.
    skipped_rewrites = Cuda.skipped_rewrites
    kernels = Kernels(
        emitter="qdq_inputs",
        static=QuantSpec(granularity="tensor"),
        per_token=None,
        missing=dict.fromkeys(
            ("embedding", "other"), "TensorRT's int8 weights are for linear layers and convolutions"
        ),
        only="TensorRT takes static, symmetric int8 only",
    )

    def provider_options(self, precision: Precision) -> dict[str, bool]:
        """Enable the model's precisions. What is not int8 may be float16, as on CUDA."""
        kinds = [] if precision == "fp32" else [*precision.split("+"), "fp16"]
        return {f"trt_{kind}_enable": True for kind in kinds}

    def shape_options(self, least: Shapes, usual: Shapes, most: Shapes) -> dict[str, str]:
        """Give TensorRT a profile, without which each new shape would build a new engine."""
        return {
            f"trt_profile_{end}_shapes": ",".join(
                f"{name}:{'x'.join(map(str, shape))}" for name, shape in shapes.items()
            )
            for end, shapes in {"min": least, "opt": usual, "max": most}.items()
            if shapes
        }

    def cache_options(self, digest: str) -> dict[str, bool | str]:
        """Cache the engines under the model's digest.

        The runtime tells engines apart by their graphs' names, and would reuse other weights.
        """
        return {
            "trt_engine_cache_enable": True,
            "trt_engine_cache_path": "trt_engines",
            "trt_engine_cache_prefix": digest,
        }
