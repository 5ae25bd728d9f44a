from collections import Counter

import numpy as np
import pytest

from pipeline import PipelineError
from pipeline.data.options import DataOptions
from pipeline.data.sampling import choose_splits, select_rows


def options(calibration=10, evaluation=20, **more):
    sizes = {"calibration": {"size": calibration}, "evaluation": {"size": evaluation}}
    return DataOptions(source="x", **sizes, **more)


def test_a_sorted_source_yields_every_class_and_then_their_proportions():
    classes = [0] * 900 + [1] * 98 + [2, 3]
    few, many = (select_rows(classes, "evaluation", options(evaluation=n), False) for n in (4, 102))
    assert sorted(classes[row] for row in few) == [0, 1, 2, 3]
    assert abs(Counter(classes[row] for row in many)[0] - 90) <= 1
    assert many[:4] == few


def test_the_seed_decides():
    first, again, other = (
        select_rows([0] * 99, "evaluation", options(seed=s), False) for s in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize("seed", range(20))
def test_a_shared_split_is_divided_without_overlap(seed):
    random = np.random.default_rng(seed)
    classes = random.integers(0, 7, random.integers(2, 60)).tolist()
    chosen = options(*random.integers(1, 60, 2).tolist(), seed=seed)
    parts = [select_rows(classes, role, chosen, True) for role in ("calibration", "evaluation")]
    assert all(parts)
    assert len({*parts[0], *parts[1]}) == len(parts[0]) + len(parts[1])


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["Train", "VAL"], ["Train", "VAL"]),
        (["test", "train", "validation"], ["train", "validation"]),
        (["anything"], ["anything", "anything"]),
        (["test"], ["test", "test"]),
    ],
)
def test_splits_are_inferred(names, expected):
    assert list(choose_splits(names, options(), lenient=False).values()) == expected


def test_a_missing_split_is_an_error_unless_the_source_was_replaced():
    named = DataOptions(source="x", evaluation={"split": "tset"})
    with pytest.raises(PipelineError, match=r"data\.evaluation\.split.*'test'"):
        choose_splits(["train", "test"], named, lenient=False)
    assert choose_splits(["train", "val"], named, lenient=True)["evaluation"] == "val"


def test_training_data_is_not_evaluated_on_while_another_split_exists():
    with pytest.raises(PipelineError, match="cannot tell"):
        choose_splits(["train", "holdout"], options(), lenient=False)
