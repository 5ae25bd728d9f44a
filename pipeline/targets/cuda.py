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

    # A MatMulNBits that has taken its bias loses its fastest kernels.
    session_config = MappingProxyType(
        {"optimization.disable_specified_optimizers": "MatMulNBitsFusion"}
    )
    # TF32 keeps ten bits of a float32's 23.
    exact_options = MappingProxyType({"use_tf32": "0"})
    # The layout of the tensor cores. It also moves the arithmetic of shapes to the GPU.
    convolution_options = MappingProxyType({"prefer_nhwc": "1", "fuse_conv_bias": "1"})
    # Flash, memory-efficient and plain attention. cuDNN's would build a plan for each new length.
    stepping_options = MappingProxyType({"sdpa_kernel": str(1 | 2 | 16)})
    replays = True
    in_genai = "cuda"

    # single_query takes a fused attention apart. remove_padding makes shapes depend on the data,
    # so the GPU would wait for the host. frame_product serves only the CPU's scales for each frame.
    # share_cache writes an operator whose CUDA kernel takes no float32 cache. A replayed step has
    # one token, and so no use for more_logits.
    skipped_rewrites = (
        *("frame_product", "single_query", "remove_padding", "share_cache", "more_logits"),
    )
    added_rewrites = (
        *("leading_tokens", "rms_norm", "embed_norm", "mask_lengths", "project_attention"),
        *("skip_norm", "bias_gelu", "fixed_reshapes", "device_cache"),
    )
    prefers_float16 = True
    kernels = Kernels(
        emitter="weight_only",
        # The one block size that all of its MatMulNBits kernels take.
        weights=QuantSpec(signed=False, granularity="block", block_size=32),
        static=None,
        per_token=None,
        only="CUDA gets int8 weights, and computes in float16",
    )
