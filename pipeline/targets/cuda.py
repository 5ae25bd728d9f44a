"""ONNX Runtime's CUDA provider: int8 weights, and float16 for all else."""

from types import MappingProxyType

from pipeline.core.quant_spec import QuantSpec
from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.kernels import Kernels


@Registry.register_target("cuda")
class Cuda(Target):
    aliases = ("gpu",)
    execution_providers = ("CUDAExecutionProvider",)
    device = "cuda"
    install = (
        "pip uninstall -y onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
    )
    requirements = "an NVIDIA GPU, its driver, and the CUDA and cuDNN libraries"

    # The fused integer kernels are off by default, and are not for a layer that has taken its bias.
    session_config = MappingProxyType(
        {
            "ep.cuda.fpa_intb_gemm": "1",
            "optimization.disable_specified_optimizers": "MatMulNBitsFusion",
        }
    )

    # single_query takes a fused attention apart. remove_padding makes shapes depend on the data,
    # so the GPU would wait for the host. frame_product serves only the CPU's scales for each frame.
    # share_cache writes an operator whose CUDA kernel takes no float32 cache.
    skipped_rewrites = ("frame_product", "single_query", "remove_padding", "share_cache")
    prefers_float16 = True
    kernels = Kernels(
        emitter="weight_only",
        # The one block size that all of its MatMulNBits kernels take.
        weights=QuantSpec(signed=False, granularity="block", block_size=32),
        static=None,
        per_token=None,
        missing={
            "convolution": "CUDA has no int8 convolution kernel",
            "other": "CUDA has no int8 kernel for it",
        },
        only="CUDA gets float activations, and int8 weights with a scale for each block",
        label="CUDA",
    )
