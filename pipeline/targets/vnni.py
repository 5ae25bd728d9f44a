"""x86 with VNNI or AMX, whose kernels add in 32 bits. Its weights get the whole range of int8."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.costs import X86
from pipeline.targets.kernels import EXACT_SUMS, Kernels


@Registry.register_target("vnni")
class Vnni(Target):
    aliases = ("amx",)
    cpu_flags = ("avx512_vnni", "avx512vnni", "avx_vnni", "amx_int8")
    session_config = EXACT_SUMS
    kernels = Kernels(saturates=False, costs=X86)
    caveat = (
        "On an x86 CPU without VNNI this model gives wrong results, unless the session sets "
        "session.x64quantprecision as the report's lines of code do."
    )
