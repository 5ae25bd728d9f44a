"""64-bit Arm, whose kernels add in 32 bits. Its weights get the whole range of int8."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.kernels import Kernels
from pipeline.targets.vnni import Vnni


@Registry.register_target("arm64")
class Arm64(Target):
    aliases = ("arm",)
    cpu_flags = ("asimd", "arm_8")
    session_config, caveat = Vnni.session_config, Vnni.caveat
    kernels = Kernels(saturates=False)
