"""x86 with VNNI or AMX. It gets the CPU's model, and is timed only on a CPU of its kind."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.cpu import Cpu


@Registry.register_target("vnni")
class Vnni(Target):
    aliases = ("amx",)
    cpu_flags = ("avx512_vnni", "avx512vnni", "avx_vnni", "amx_int8")
    kernels = Cpu.kernels
