"""What every draft of a plan starts from: a rotated model, and the layers that need eight bits.

Both take runs of the whole model, so they are cached apart from the result.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.batching import repeat_to
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.errors import PipelineError
from pipeline.core.memory import release_memory
from pipeline.core.progress import step
from pipeline.data.batches import Data
from pipeline.graph.files import load_model, save_model
from pipeline.graph.probe import fixed_batch, open_session, relative_error, run_probes
from pipeline.passes.quantize import Quantize
from pipeline.passes.quantize.algorithms.rotation import rotate_stream
from pipeline.passes.quantize.blocks import reads_prompts
from pipeline.passes.quantize.config import Config
from pipeline.passes.quantize.mixed_precision import needing_eight_bits
from pipeline.passes.quantize.plan import Plan
from pipeline.passes.quantize.planner import make_plan

_TOLERANCE = 1e-3


def drafter(
    parent: Artifact, options: Quantize, data: Data | None, cache: Cache
) -> Callable[[], Plan]:
    config, eight_bits = Config.of(options), list[str]()
    rotated = _rotated(parent, config, data, cache) if data else None

    def draft() -> Plan:
        plan = make_plan(parent, options, data is not None, rotated)
        plan.eight_bits = eight_bits
        return plan

    if data and options.bits < 8:

        def build(folder: Path) -> None:
            write_json(folder / "layers.json", needing_eight_bits(draft, data, cache))

        key = [parent.key, options.model_dump(), repr(config), data.fingerprint]
        eight_bits = read_json(cache.entry("bits", key, build) / "layers.json")
        release_memory()
    return draft


def _rotated(parent: Artifact, config: Config, data: Data, cache: Cache) -> Artifact | None:
    def build(folder: Path) -> None:
        model, sample = load_model(parent.model_path), next(iter(data)).arrays
        sample = repeat_to(sample, fixed_batch(model) or 1)
        with step("Rotating the residual stream"), suppress(PipelineError):
            (probe,) = run_probes(model, [sample])
            if rotate_stream(model, probe):
                outputs = open_session(model, [], optimize=False).run(sample)
                if relative_error(probe.outputs, outputs) <= _TOLERANCE:
                    save_model(model, folder / parent.model_path.name)

    if config.bits == 8 and not (
        config.has_blocks and reads_prompts(load_model(parent.model_path).graph)
    ):
        return None
    folder = cache.entry("rotated", [parent.key, data.fingerprint], build)
    release_memory()
    rotated = Artifact(parent.name, folder, graph=parent.graph)
    return rotated if rotated.graphs else None
