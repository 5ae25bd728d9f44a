"""Folders of images and masks that would be judged on other data than their owner means."""

import pytest
from PIL import Image

from pipeline import PipelineError
from pipeline.data.sources.mask_folder import with_masks
from pipeline.data.sources.source import Source


def splits(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        Image.new("L", (4, 4)).save(root / folder / "0.png")
    return with_masks(Source(str(root), "", lambda _: {"no masks": None}), set()).open(root)


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        (["val/images", "val/drawn"], "drawn.0.png may be the mask of .*images.0.png"),
        (["train/images", "train/masks", "val/images"], "no image of the split 'val' has a mask"),
    ],
)
def test_masks_that_are_not_found_are_refused(folders, message, tmp_path):
    with pytest.raises(PipelineError, match=message):
        splits(tmp_path, *folders)


@pytest.mark.parametrize("folders", [["cat", "dog"], ["train/images", "val"], ["img/a", "img/b"]])
def test_images_alone_may_share_their_names(folders, tmp_path):
    assert [*splits(tmp_path, *folders)] == ["no masks"]
