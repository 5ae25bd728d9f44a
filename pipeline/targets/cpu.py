"""ONNX Runtime's CPU provider."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import DEFAULT_TARGET, Target
from pipeline.targets.costs import X86
from pipeline.targets.kernels import Kernels


@Registry.register_target(DEFAULT_TARGET)
class Cpu(Target):
    kernels = Kernels(costs=X86)
