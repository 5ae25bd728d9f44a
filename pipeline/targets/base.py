"""What the passes and the runtime ask of a target. The defaults are the CPU's."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from pipeline.core.artifact import Precision
from pipeline.hooks.catalog import Named
from pipeline.targets.kernels import Kernels
from pipeline_runtime.sessions.settings import CPU_PROVIDER

DEFAULT_TARGET = "cpu"

Shapes = dict[str, tuple[int, ...]]


class Target(Named):
    runtime: Literal["onnxruntime", "openvino"] = "onnxruntime"
    execution_providers: tuple[str, ...] = (CPU_PROVIDER,)
    """The target's own provider, and then those that take the nodes which it refuses."""
    device = "cpu"
    """Where its tensors live, in ONNX Runtime's word."""
    install = ""
    """The command that installs its provider."""
    requirements = ""
    """What else the provider needs in order to start."""
    cpu_flags: tuple[str, ...] = ()
    """It runs only on a CPU that has one of these."""
    optimization: str | None = None
    """The one level of the runtime's own rewrites that it works at, if not any."""
    session_config: Mapping[str, str] = MappingProxyType({})
    exact_options: Mapping[str, str] | None = None
    """The provider options under which it computes float32 as the CPU does, if it can."""
    convolution_options: Mapping[str, str] = MappingProxyType({})
    """The provider options for a model that is mostly float16 convolutions of images."""
    stepping_options: Mapping[str, str] = MappingProxyType({})
    """The provider options for a model of many calls, whose shapes seldom repeat."""
    replays = False
    """Whether it can capture a run as a CUDA graph, and replay that."""
    in_genai = ""
    """The name of its provider in onnxruntime-genai, unless that is the CPU or has none."""
    caveat = ""
    """What its report warns of."""

    max_opset: int | None = None
    """Rewrites that need a later one are left out."""
    opset: int | None = None
    """The finished model is lowered to this one."""
    skipped_rewrites: tuple[str, ...] = ()
    added_rewrites: tuple[str, ...] = ()
    """The rewrites that it gets although they are off by default."""
    follows_data = True
    """Whether it runs well a graph whose path and shapes depend on the input's content."""
    kernels = Kernels()
    prefers_float16 = False
    """Whether what a quantized model keeps in float should be float16."""

    def provider_options(self, precision: Precision) -> Mapping[str, bool | str]:
        return {}

    def shape_options(self, least: Shapes, usual: Shapes, most: Shapes) -> Mapping[str, str]:
        """Return the provider options that say which shapes the inputs will have."""
        return {}

    def cache_options(self, digest: str) -> Mapping[str, bool | str]:
        """Return the provider options with which a session keeps the model once compiled."""
        return {}

    @property
    def is_default(self) -> bool:
        """Tell whether it gets the output folder itself, and the recipe's passes unchanged."""
        return self.name == DEFAULT_TARGET

    @property
    def execution_provider(self) -> str:
        return self.execution_providers[0]

    @property
    def uses_onnxruntime(self) -> bool:
        return self.runtime == "onnxruntime"

    @property
    def runs_anywhere(self) -> bool:
        """Tell whether every build of ONNX Runtime has its provider."""
        return self.execution_provider == CPU_PROVIDER

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"
