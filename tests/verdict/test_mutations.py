"""No damaged model passes, and no sound one fails. A new task joins ``MODELS``."""

import pytest

from benchmarks.mutations import SOUND, damaged, verdict
from benchmarks.mutations.damage import DAMAGES, applies
from benchmarks.mutations.models import MODELS, build
from pipeline.tasks import TASKS

# The quick suite takes a third of the damages for each model, in turn, and the slow one the rest.
ONLY_SLOW = {"object-detection", "question-answering", "token-classification", "fill-mask"}
ONLY_SLOW |= {"speech-recognition", "reranking", "next-token scores", "a probability"}
ONLY_SLOW |= {"regression", "retrieval", "embeddings"}
ONLY_SLOW |= {"semantic-segmentation", "a foreground's mask", "custom"}
RUNS = [
    pytest.param(
        name,
        labels,
        third,
        marks=pytest.mark.slow
        if name in ONLY_SLOW or (labels, third) != (bool(case.label), index % 3)
        else [],
    )
    for index, (name, case) in enumerate(MODELS.items())
    for labels in {False, bool(case.label)}
    for third in range(3)
]


def test_every_task_is_in_the_suite():
    assert {case.task for case in MODELS.values()} == {
        # These are damaged in test_generation_mutations.py.
        name
        for name, task in TASKS.built_in.items()
        if task.runner == "single_call"
    }


@pytest.mark.parametrize(("name", "is_labelled", "third"), RUNS)
def test_damage_never_passes_and_soundness_never_fails(name, is_labelled, third, tmp_path):
    def judged(passes):
        return verdict(name, passes, is_labelled, 0, tmp_path)

    assert judged(SOUND["unchanged"]) == "pass"
    # With labels, a point of 600 samples' metric is within chance of int8's flips.
    assert judged(SOUND["int8"]) in ("pass", *["inconclusive"] * is_labelled)
    kinds = [how for how in DAMAGES[third::3] if applies(how, build(name, 0))]
    assert [how for how in kinds if judged(damaged(name, how)) == "pass"] == []
