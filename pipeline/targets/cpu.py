"""ONNX Runtime's CPU provider."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import DEFAULT_TARGET, Target


@Registry.register_target(DEFAULT_TARGET)
class Cpu(Target):
    pass
