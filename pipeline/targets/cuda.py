"""ONNX Runtime's CUDA provider: int8 weights, and float16 for all else."""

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

    # single_query takes a fused attention apart. remove_padding makes shapes depend on the data,
    # so the GPU would wait for the host.
    skipped_rewrites = ("single_query", "remove_padding")
    prefers_float16 = True
    kernels = Kernels(
        layers=("MatMul", "Gemm", "Gather"),
        is_weight_only=True,
        summary="CUDA gets float activations, and int8 weights with a scale for each block",
        limits={
            "mode": ("auto", "dynamic"),
            "activations": ({},),
            "activation_type": (),
            "symmetric": (),
            "calibration": (),
            "weight_type": ("int8",),
            "per_channel": (True,),
            "reduce_range": (False,),
        },
    )
