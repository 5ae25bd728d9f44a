"""Random networks are timed in float and in int8. The prices are the non-negative ones with the
least relative error.
"""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit

import numpy as np
import typer
from scipy.optimize import nnls

from benchmarks.costs import convolutions, linears
from pipeline.data.store import Store
from pipeline.evaluate.machine import cpu_name
from pipeline.passes.quantize.work import Work
from pipeline.sessions import session_for

_RUNS = 21


def fit(forms: Callable[[Path, np.random.Generator], list[Work]], networks: int) -> None:
    """``forms`` writes a network as ``0.onnx``, ``1.onnx`` and so on, and gives each one's work."""
    random, rows, times = np.random.default_rng(0), [], list[float]()
    # The first network is timed beside every other, and shows how the machine drifts.
    pace, paces = None, []
    for _ in range(networks):
        with TemporaryDirectory() as name:
            folder = Path(name)
            rows += (found := forms(folder, random))
            sessions = [session_for(folder / f"{n}.onnx", threads=2) for n in range(len(found))]
            calls = [session.call_to_time(Store(folder)[0].arrays) for session in sessions]
        pace = pace or calls[0]
        seconds = np.array(
            [[timeit(call, number=1) for call in (pace, *calls)] for _ in range(_RUNS)]
        )
        paces.append(np.median(seconds[:, 0]))
        times += [*np.median(seconds[:, 1:] / seconds[:, :1], axis=0)]
    units = sorted({unit for row in rows for unit, _ in row})
    table = np.array([[row[unit, side] for unit in units for side in (0, 1)] + [1] for row in rows])
    table /= 1e9 * np.median(paces) * np.array(times)[:, np.newaxis]
    sizes = np.maximum(table.max(axis=0), 1e-30)
    prices = nnls(table / sizes, np.ones(len(rows)))[0] / sizes
    for unit, in_float, in_int8 in zip(units, prices[::2], prices[1::2], strict=False):
        print(f'    "{unit}": ({in_float:.3g}, {in_int8:.3g}),')
    errors = (table @ prices).reshape(networks, -1)
    off = np.median(np.abs(errors[:, 1:] / errors[:, :1] - 1))
    print(f"{cpu_name()}: the ratio of two forms' times is off by {off:.0%} in the median.")


def main(convolutional: int = 100, linear: int = 100) -> None:
    """How many networks of each kind to time."""
    for kind, networks in ((convolutions, convolutional), (linears, linear)):
        if networks:
            fit(kind.forms, networks)


typer.run(main)
