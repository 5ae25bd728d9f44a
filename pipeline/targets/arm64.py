"""64-bit Arm. It gets the CPU's form without the cost model, whose prices are those of x86."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target


@Registry.register_target("arm64")
class Arm64(Target):
    aliases = ("arm",)
    cpu_flags = ("asimd", "arm_8")
