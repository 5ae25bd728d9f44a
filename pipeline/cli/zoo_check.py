"""Taking a zoo model through every pass, and comparing each result with PyTorch."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from pipeline.core.cache import Cache
from pipeline.core.progress import silenced
from pipeline.core.synthetic import synthetic_inputs
from pipeline.data.batches import Data
from pipeline.data.store import Store, write_batches
from pipeline.evaluate.fidelity import fidelity
from pipeline.graph.probe import relative_error
from pipeline.models.find import find_model
from pipeline.models.spec import TorchModel
from pipeline.models.zoo import model_zoo
from pipeline.models.zoo.registry import Pretrained
from pipeline.passes.base import Context
from pipeline.passes.chain import apply_passes
from pipeline.passes.export import Export
from pipeline.passes.optimize import Optimize
from pipeline.passes.quantize import Quantize
from pipeline.sessions import session_for
from pipeline_runtime.batching import Arrays, Batch
from pipeline_runtime.errors import PipelineError, suggestion
from pipeline_runtime.predictors.tensors import real_tokens

_TOLERANCE = 1e-3
_LEAST_SNR_DB = 20
_CALIBRATION_BATCHES = 16
# Batch sizes and shortenings that neither the export nor the optimizer has tried.
_UNTRACED = ((1, 5), (5, 2), (7, 0))


def check_rows(pattern: str | None) -> Iterator[tuple[str, bool]]:
    """Yield a line for each matching model, and whether nothing was wrong with it."""
    if pattern:
        names = [name for name in model_zoo if pattern in name or fnmatchcase(name, pattern)]
    else:
        names = [n for n, entry in model_zoo.items() if not isinstance(entry.model_fn, Pretrained)]
    if not names:
        raise PipelineError(
            f"no zoo model matches {pattern!r}. {suggestion(str(pattern), model_zoo)}"
        )
    for name in names:
        start = name.ljust(max(map(len, names)))
        if missing := getattr(model_zoo[name].model_fn, "missing", None):
            yield f"{start}  skipped  {missing}", True
            continue
        try:
            with silenced():
                export, optimized, snr_db = _check_model(name)
        except PipelineError as error:
            yield f"{start}  FAILED  {error}", False
            continue
        is_right = max(export, optimized) <= _TOLERANCE and snr_db >= _LEAST_SNR_DB
        figures = f"export {export:.1e}, optimized {optimized:.1e}, int8 {snr_db:.1f} dB"
        yield f"{start}  {'ok' if is_right else 'FAILED'}  {figures}", is_right


def _check_model(name: str) -> tuple[float, float, float]:
    """Return the relative errors of the export and the optimized model, and int8's SNR in dB."""
    import torch

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folder, spec = Path(scratch), find_model(name)
        cache = Cache(folder / "cache")
        signature, source = spec.signature(cache), spec.load()
        assert isinstance(source, TorchModel)
        shapes = {key: tuple(tensor.shape[1:]) for key, tensor in source.example.items()}
        synthetic = (
            synthetic_inputs(signature.inputs, shapes, 4, seed=seed + 1)
            for seed in range(_CALIBRATION_BATCHES)
        )
        write_batches(folder, (Batch(arrays, [None] * 4) for arrays in synthetic))
        context = Context(spec, signature, shapes, Data(Store(folder)), cache)
        artifacts = apply_passes([Export(), Optimize(), Quantize()], context)
        sessions = [session_for(artifact.model_path) for artifact in artifacts]
    # An axis that the model's code fixes cannot be shortened.
    specs = [
        s.model_copy(update={"shape": sessions[0].input_shapes[s.name]}) for s in signature.inputs
    ]
    results: list[list[Arrays]] = []
    for batch, shorter_by in _UNTRACED:
        inputs = synthetic_inputs(specs, shapes, batch, shorter_by)
        with torch.no_grad():
            tensors = source.call({key: torch.from_numpy(array) for key, array in inputs.items()})
        outputs = [{k: v.numpy() for k, v in tensors.items()}, *(s.run(inputs) for s in sessions)]
        results.append([real_tokens(output, Batch(inputs, [])) for output in outputs])
    export, optimize = (max(relative_error(row[0], row[i]) for row in results) for i in (1, 2))
    return export, optimize, min(_snr_db(results, key) for key in results[0][0])


def _snr_db(results: list[list[Arrays]], output: str) -> float:
    metrics, broken = fidelity(((row[0][output], row[-1][output]) for row in results), False)
    return -np.inf if broken else metrics["snr_db"].value
