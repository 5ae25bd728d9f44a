"""Standard operators of opset 18: for ONNX Runtime from 1.18, mobile builds and other runtimes."""

from pipeline.hooks.registry import Registry
from pipeline.targets.base import Target
from pipeline.targets.kernels import Kernels


@Registry.register_target("portable")
class Portable(Target):
    aliases = ("mobile",)
    opset = 18
    # share_cache writes an operator of ONNX Runtime's own. remove_padding makes shapes depend on
    # the data, which many runtimes cannot plan for, and more_logits an input with a default.
    skipped_rewrites: tuple[str, ...] = ("share_cache", "remove_padding", "more_logits")
    follows_data = False
    kernels = Kernels(emitter="qdq", may_pad_channels=True)
