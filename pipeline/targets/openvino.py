"""OpenVINO's own runtime, on the CPU. It reads the standard form, and fuses it as it compiles."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.portable import Portable


@Registry.register_target("openvino")
class OpenVino(Target):
    aliases = ("ov", "intel")
    runtime = "openvino"
    execution_providers = ("OpenVINO",)
    install = "pip install 'pipeline-onnx[openvino]'"
    follows_data = False
    opset, skipped_rewrites, kernels = Portable.opset, Portable.skipped_rewrites, Portable.kernels
