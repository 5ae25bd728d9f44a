"""ONNX Runtime's TensorRT provider: static, signed, symmetric QDQ."""

from pipeline.core.artifact import Precision
from pipeline.core.quant_spec import QuantSpec
from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.cuda import Cuda
from pipeline.targets.kernels import Kernels


@Registry.register_target("tensorrt")
class TensorRT(Target):
    aliases = ("trt",)
    execution_providers = ("TensorrtExecutionProvider", *Cuda.execution_providers)
    device, install = Cuda.device, Cuda.install
    requirements = "an NVIDIA GPU, its driver, and the CUDA, cuDNN and TensorRT libraries"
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
        # It does not, but the CPU that checks its model may.
        saturates=True,
        missing=dict.fromkeys(
            ("embedding", "other"), "TensorRT's int8 weights are for linear layers and convolutions"
        ),
        only="TensorRT takes static, symmetric int8 only",
    )

    def provider_options(self, precision: Precision) -> dict[str, bool]:
        return {f"trt_{kind}_enable": True for kind in precision.split("+") if kind != "fp32"}
