"""``python -m benchmarks.mutations [SEED...]`` prints the table, and fails on a wrong verdict."""

import sys
from collections import Counter
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.mutations import SOUND, damaged, verdict
from benchmarks.mutations.damage import DAMAGES, applies
from benchmarks.mutations.models import MODELS, build
from pipeline.report import markdown
from pipeline.report.tables import Table

_VERDICTS = ("pass", "inconclusive", "fail")


def main(seeds: list[int]) -> int:
    rows, wrong = [], []
    for name, case in MODELS.items():
        trials = {how: ("sound", passes) for how, passes in SOUND.items()}
        trials |= {
            how: ("damaged", damaged(name, how)) for how in DAMAGES if applies(how, build(name, 0))
        }
        counts = Counter[tuple[str, str]]()
        with TemporaryDirectory() as folder:
            for seed, is_labelled, how in product(seeds, {False, bool(case.label)}, trials):
                kind, passes = trials[how]
                result = kind, verdict(name, passes, is_labelled, seed, Path(folder))
                counts[result] += 1
                if result in (("sound", "fail"), ("damaged", "pass")):
                    wrong.append(f"{name}, {how}, seed {seed}, labels {is_labelled}: {result[1]}")
        cells = (
            " / ".join(str(counts[kind, v]) for v in _VERDICTS) for kind in ("sound", "damaged")
        )
        rows.append([name, *cells])
    print(markdown.table(Table(["Task or output", "Sound", "Damaged"], rows)), *wrong, sep="\n")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main([*map(int, sys.argv[1:])] or [1]))
