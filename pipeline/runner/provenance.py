"""Digests of what went into a run, to tell later what changed."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pipeline.core.artifact import Artifact
from pipeline.core.cache import Cache, read_json, write_json
from pipeline.core.fingerprint import content_digest, digest
from pipeline.evaluate.runners import runner_of
from pipeline.hooks.hook import Hook
from pipeline.recipe.hooks import Hooks
from pipeline.report.model import Provenance
from pipeline.runner.inputs import Inputs

_DIGEST_LENGTH = 12


def provenance(artifacts: list[Artifact], inputs: Inputs, hooks: Hooks, cache: Cache) -> Provenance:
    def build(folder: Path) -> None:
        model = content_digest(artifacts[-1].model_files)
        export = artifacts[0]
        graphs = [export.graphs[name] for name in runner_of(inputs.signature).digested_graphs]
        digests = [model, content_digest(export.model_files), _weight_digests(graphs)]
        write_json(folder / "digests.json", digests)

    entry = cache.entry("digests", [artifacts[0].key, artifacts[-1].key], build)
    model, export, weights = read_json(entry / "digests.json")
    used = {
        f"{kind} {hook.name}": hook.identity[:_DIGEST_LENGTH]
        for kind, found in vars(hooks).items()
        for item in (found if isinstance(found, list) else [found])
        if isinstance(hook := getattr(item, "hook", item), Hook)
    }
    files = [file for file in inputs.model.companion_files if file.name != "config.json"]
    return Provenance(
        model=model,
        export=export,
        weights=weights,
        classes=digest(inputs.signature.class_names),
        preprocessing=content_digest(files) if files else None,
        calibration=inputs.calibration.data.store.fingerprint if inputs.calibration else None,
        hooks=used,
    )


def _weight_digests(graphs: Iterable[Path]) -> dict[str, str]:
    """Return the weights' digests by layer, since exporters only number a transposed weight."""
    from pipeline.graph.edit import is_op
    from pipeline.graph.files import load_model

    layers: dict[str, hashlib._Hash] = {}
    for name, value in (x for path in graphs for x in load_model(path).graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and tensor.dtype.is_floating_point() and tensor.size > 1:
            readers = (n.name for n in value.consumers() if is_op(n, "MatMul", "Gemm", "Conv"))
            own = name.removeprefix("model.").removesuffix(".weight").removesuffix(".bias")
            layers.setdefault(next(readers, None) or own, hashlib.sha256()).update(tensor.tobytes())
    return {name: content.hexdigest()[:_DIGEST_LENGTH] for name, content in layers.items()}
