"""Drafts of a plan, with a rotated model, the layers that need eight bits, and none that is slow.

The first two take many runs of the whole model, so they are cached apart from the result.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.memory import release_memory
from pipeline.core.progress import step
from pipeline.data.batches import Data
from pipeline.graph.files import load_model, save_model
from pipeline.graph.probe import Probe, fixed_batch, open_session, relative_error, run_probes
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.algorithms.rotation import rotate_stream
from pipeline.passes.quantize.blocks import reads_prompts
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.cost_model import narrow_linears, slower_in_int8
from pipeline.passes.quantize.mixed_precision import needing_eight_bits
from pipeline.passes.quantize.plan import Plan, quantized
from pipeline.passes.quantize.planner import make_plan
from pipeline_runtime.batching import Arrays, repeat_to
from pipeline_runtime.errors import PipelineError

WEAK = "it does not survive int8"
SLOW = "int8 would be slower"
_TOLERANCE = 1e-3


def drafter(
    parent: Artifact, options: Quantize, data: Data | None, cache: Cache
) -> Callable[..., Plan]:
    """Return a function that drafts a new plan, given the layers that do not survive int8."""
    config, eight_bits, probes = Config.of(options), list[str](), list[Probe]()
    rotated = _rotated(parent, config, data, cache) if data else None

    def without_slow_layers(plan: Plan) -> None:
        if not (data and (cpus := config.kernels.costs)) or options.is_static:
            return

        def probe() -> Probe:
            probes.extend(() if probes else run_probes(plan.model, [_sample(plan.model, data)]))
            return probes[0]

        if layers := {x.layer.node: x.layer.name for x in quantized(plan.convolutions)}:
            slow = slower_in_int8(plan.model.graph, layers, probe(), cpus)
            plan.compute_in_float([layers[node] for node in slow], SLOW)
        linears = [x.layer.linear for x in quantized(plan.linears) if not x.asked_scheme]
        narrow = [x.name for costs in cpus for x in narrow_linears(linears, probe, costs)]
        plan.compute_in_float(narrow, SLOW)

    def draft(weak: Collection[str] = ()) -> Plan:
        plan = make_plan(parent, options, data is not None, rotated)
        plan.eight_bits = eight_bits
        without_slow_layers(plan)
        if weak:
            # Weak layers break up regions, whose remains may no longer pay for their conversions.
            plan.compute_in_float(weak, WEAK)
            without_slow_layers(plan)
        return plan

    if data and options.bits < 8:

        def build(folder: Path) -> None:
            write_json(folder / "layers.json", needing_eight_bits(draft, data, cache))

        key = [parent.key, options.model_dump(), repr(config), data.fingerprint]
        eight_bits = read_json(cache.entry("bits", key, build) / "layers.json")
        release_memory()
    return draft


def _sample(model: ir.Model, data: Data) -> Arrays:
    return repeat_to(next(iter(data)).arrays, fixed_batch(model) or 1)


def discard_rotated(parent: Artifact, data: Data, cache: Cache) -> None:
    """Drop a large model's rotated copy from the cache, since a rerun does not read it."""
    if parent.is_large:
        cache.discard(*_rotated_key(parent, data))


def _rotated_key(parent: Artifact, data: Data) -> tuple[str, list[str]]:
    return "rotated", [parent.key, data.fingerprint]


def _rotated(parent: Artifact, config: Config, data: Data, cache: Cache) -> Artifact | None:
    def build(folder: Path) -> None:
        model = load_model(parent.model_path)
        sample = _sample(model, data)
        with step("Rotating the residual stream"), suppress(PipelineError):
            (probe,) = run_probes(model, [sample])
            if rotate_stream(model, probe):
                outputs = open_session(model, [], optimize=False).run(sample)
                if relative_error(probe.outputs, outputs) <= _TOLERANCE:
                    save_model(model, folder / parent.model_path.name)

    # In float16 too, a rotated stream is safer: its few huge channels are spread over all.
    gains = config.has_blocks or config.weights.block_size
    if config.bits == 8 and not (gains and reads_prompts(load_model(parent.model_path).graph)):
        return None
    folder = cache.entry(*_rotated_key(parent, data), build)
    release_memory()
    rotated = Artifact(parent.name, folder, graph=parent.graph)
    return rotated if rotated.graphs else None
