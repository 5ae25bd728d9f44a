"""Writing a plan into the graph, in the form that the target's kernels name."""

from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.emit.base import Emitter
from pipeline.passes.quantize.emit.fused import FusedEmitter
from pipeline.passes.quantize.emit.qdq_inputs import QdqInputsEmitter
from pipeline.passes.quantize.emit.weight_only import WeightOnlyEmitter
from pipeline.targets.kernels import EmitterName

_EMITTERS: dict[EmitterName, type[Emitter]] = {
    "qdq": Emitter,
    "fused": FusedEmitter,
    "qdq_inputs": QdqInputsEmitter,
    "weight_only": WeightOnlyEmitter,
}


def emitter_for(config: Config) -> Emitter:
    return _EMITTERS[config.emitter](config)
