"""onnxruntime-web in WebAssembly, which transformers.js runs on."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.kernels import Kernels
from pipeline.targets.portable import Portable


@Registry.register_target("web")
class Web(Target):
    aliases = ("browser", "wasm")
    # transformers.js pins its runtime, so a page may well be on an old one.
    opset = 21
    skipped_rewrites = Portable.skipped_rewrites
    follows_data = False
    # The integer kernel that is written for WebAssembly is the one without blocks.
    kernels = Kernels(has_fast_blocks=False)
    caveat = "Its times are those of the CPU provider on this machine. A browser's are longer."
