"""What the passes and the runtime ask of a target. The defaults are the CPU's."""

from pipeline.core.artifact import Precision
from pipeline.hooks.catalog import Named
from pipeline.targets.kernels import Kernels

DEFAULT_TARGET = "cpu"
_CPU_PROVIDER = "CPUExecutionProvider"


class Target(Named):
    execution_providers: tuple[str, ...] = (_CPU_PROVIDER,)
    """Its own first, then those that take the nodes which it refuses."""
    device = "cpu"
    """Where its tensors live, in ONNX Runtime's word."""
    install = ""
    """The command that installs its provider."""
    requirements = ""
    """What else the provider needs in order to start."""
    optimization: str | None = None
    """The one level of the runtime's own rewrites that it works at, if not any."""

    max_opset: int | None = None
    """Rewrites that need a later one are left out."""
    skipped_rewrites: tuple[str, ...] = ()
    kernels = Kernels()
    prefers_float16 = False
    """Whether what a quantized model keeps in float should be float16."""

    def provider_options(self, precision: Precision) -> dict[str, bool]:
        return {}

    @property
    def is_default(self) -> bool:
        """Its model gets the output folder itself, and the recipe's passes as they are written."""
        return self.name == DEFAULT_TARGET

    @property
    def execution_provider(self) -> str:
        return self.execution_providers[0]

    @property
    def runs_anywhere(self) -> bool:
        """Whether every build of ONNX Runtime can run and time it."""
        return self.execution_provider == _CPU_PROVIDER

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"
