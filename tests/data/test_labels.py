from pathlib import Path

import pytest
from timm.data import ImageNetInfo

from pipeline import PipelineError
from pipeline.data.labels.matching import Labels, match_labels
from pipeline.data.options import DataOptions
from pipeline.data.sources.image_folder import image_splits
from pipeline_runtime.signature import Signature

INFO = ImageNetInfo()
SYNSETS = INFO.label_names()
WORDS = [INFO.index_to_description(index) for index in range(1000)]


def matched(values, names=None, classes=None, **options):
    """``classes`` holds the model's class names, or their number."""
    named = not isinstance(classes, int)
    model = Signature(
        inputs=(),
        class_count=len(classes) if named else classes,
        class_names=classes if named else None,
    )
    labels, method = match_labels(Labels(values, names), model, DataOptions(source="x", **options))
    return labels.values, method


@pytest.mark.parametrize("classes", [1000, WORDS, SYNSETS])
def test_a_subset_of_synsets_takes_its_labels_from_the_synset(classes):
    assert matched([0, 199, 3], SYNSETS[::5], classes) == ([0, 995, 15], "synset")


def test_synsets_find_their_classes_in_a_head_with_its_own_order():
    assert matched([0, 1], SYNSETS[:2], ["goldfish", "dog", "Tench"])[0] == [2, 0]
    assert matched([0, 1], SYNSETS[:2], WORDS[::-1])[0] == [999, 998]


def test_imagenet_descriptions_match_a_head_without_names():
    names = [f"{word}2" if word in WORDS[:index] else word for index, word in enumerate(WORDS)]
    assert matched([134, 517], names, 1000)[0] == [134, 517]


def test_numbered_folders_go_by_number_not_by_position():
    assert matched([0, 1, 2], ["10", "2", "999"], 1000) == ([10, 2, 999], "index")


def test_classes_that_are_named_by_numbers():
    swapped = ["0", "1", "3", "2"]
    with pytest.raises(PipelineError, match=r"names or positions.*\{2: 3, 3: 2\}"):
        matched([0, 1, 2, 3], None, swapped)
    assert matched([0, 1, 2, 3], None, swapped, label_map={2: 3, 3: 2})[0] == [0, 1, 3, 2]
    assert matched([0, 1, 2, 3], None, swapped, labels="index")[0] == [0, 1, 2, 3]
    assert matched([1, 3], None, ["1", "2", "3"]) == ([0, 2], "name")
    assert matched([0, 2], None, ["1", "2", "3"]) == ([0, 2], "index")
    assert matched([-1, 0, 1], None, ["-1", "0", "1"]) == ([0, 1, 2], "name")


def test_names_ignore_case_separators_and_synonyms():
    classes = ["tabby, tabby cat", "Hot Dog", "car"]
    assert matched(["hot_dog", "Tabby-Cat", "CAR"], None, classes) == ([1, 0, 2], "name")


def test_missing_labels_are_not_the_last_class():
    assert matched([-1, 1, None], ["a", "b"], ["a", "b"])[0] == [None, 1, None]


def test_a_1001_way_head_needs_a_known_offset():
    assert matched([0, 999], None, ["background", *WORDS])[0] == [1, 1000]
    assert matched([0], SYNSETS[:1], [*WORDS, "other"])[0] == [0]
    assert matched([0, 999], None, 1001, label_offset=1)[0] == [1, 1000]
    with pytest.raises(PipelineError, match="label_offset"):
        matched([0, 999], None, 1001)


@pytest.mark.parametrize(
    ("values", "names", "classes", "message"),
    [
        ([0, 1], ["cat", "dog"], 2, "no class names"),
        ([0, 1], ["cat", "lynx"], ["cat", "dog"], "'lynx'"),
        ([0], ["crane"], ["crane", "crane"], "'crane'"),
        ([0], SYNSETS[:1], ["cat", "dog"], SYNSETS[0]),
        (["0", "1", "#DIV/0!"], None, 2, "the labels '#DIV/0!' to"),
        ([1, 10], None, 10, "from 1 to 10"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(values, names, classes, message):
    with pytest.raises(PipelineError, match=message):
        matched(values, names, classes)


def test_the_recipe_can_say_how_labels_match():
    assert matched([0, 1], ["cat", "dog"], 2, labels="index")[0] == [0, 1]
    mapping = {"lynx": "cat", "wolf": 1}
    assert matched(["wolf", "lynx", "dog"], None, ["cat", "dog"], label_map=mapping)[0] == [1, 0, 1]


def test_minus_one_as_a_class_must_be_declared():
    with pytest.raises(PipelineError, match="label_map"):
        matched([-1, 1], None, 2)
    assert matched([-1, 1], None, 2, label_map={-1: 0})[0] == [0, 1]
    assert matched([-1, 0, 1], None, 3, label_map={-1: 0, 0: 1, 1: 2})[0] == [0, 1, 2]


def test_accents_match_however_they_are_stored():
    assert matched([0, 1], ["cafe\u0301", "the\u0301"], ["thé", "Café"])[0] == [1, 0]
    assert matched(["cafe\u0301"], None, 2, label_map={"café": 1})[0] == [1]


@pytest.mark.parametrize(
    ("folders", "classes"),
    [(SYNSETS[::5], range(0, 1000, 5)), ([*map(str, range(1000))], range(1000))],
)
def test_class_folders_are_not_numbered_by_their_position(folders, classes):
    images = [Path("/data", name, "a.jpg") for name in sorted(folders)]
    labels = image_splits(Path("/data"), images, set())["all"].labels("label")
    found = dict(zip(sorted(folders), matched(labels.values, labels.names, 1000)[0], strict=True))
    assert found == dict(zip(folders, classes, strict=True))
