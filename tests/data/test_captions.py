"""Images with a table of their texts, as people and their tools save it."""

import json

import pytest
from PIL import Image

from pipeline import PipelineError
from pipeline.data.options import DataOptions
from pipeline.data.sources.find import find_source

TEXTS = ["007", "1.50", "NA", "", "1,234", "TRUE", "1e5", "text"]


def read(folder, table, content, column="text", **options):
    """Return each split's images, by their width, with their texts."""
    for number in range(len(TEXTS)):
        Image.new("L", (number + 1, 4)).save(folder / f"{number}.png")
    (folder / table).write_bytes(content.encode())
    source = find_source(DataOptions(source=str(folder), **options), None, set())
    return {
        name: [(row["image"].width - 1, row[column]) for row in split._dataset.with_format(None)]
        for name, split in source.captioned.open(folder).items()
    }


def lines(header, row, end="\n", texts=TEXTS):
    return end.join([header, *(row.format(*pair) for pair in enumerate(texts))]) + end


@pytest.mark.parametrize(
    ("table", "content", "column"),
    [
        ("metadata.csv", lines("file_name,text", '{}.png,"{}"'), "text"),
        ("metadata.csv", lines("\ufeffFile Name;Text;\r\n;;", "{}.png;{};", "\r\n"), "Text"),
        ("metadata.csv", lines("sep=;\nfile_name;caption", ".\\{}.PNG;{}"), "caption"),
        ("labels.tsv", lines("image\tlabel", "{}\t{}"), "label"),
        ("metadata.jsonl", lines("", '{{"file_name": "{}.png", "text": "{}"}}'), "text"),
    ],
    ids=["plain", "excel", "windows paths", "bare names", "json lines"],
)
def test_texts_stay_as_they_are_written(table, content, column, tmp_path):
    assert read(tmp_path, table, content, column) == {"all": [*enumerate(TEXTS)]}


@pytest.mark.parametrize("column", ["text", "label", "price"])
def test_a_column_of_nothing_but_numbers_is_text(column, tmp_path):
    prices = ["1.50", "2.00", "10"]
    content = lines(f"file_name,{column}", "{}.png,{}", texts=prices)
    options = {"label_column": "price"} if column == "price" else {}
    assert read(tmp_path, "metadata.csv", content, column, **options)["all"] == [*enumerate(prices)]


def test_splits_come_from_a_column_and_an_image_may_be_called_text(tmp_path):
    Image.new("L", (9, 4)).save(tmp_path / "text.png")
    rows = [("0.png", 7, "train"), ("1.png", None, "val"), ("text.png", "b", "val")]
    content = json.dumps([dict(zip(("file_name", "text", "split"), x, strict=True)) for x in rows])
    found = read(tmp_path, "metadata.json", content)
    assert found == {"train": [(0, "7")], "val": [(1, None), (8, "b")]}


@pytest.mark.parametrize(
    ("table", "content", "message"),
    [
        ("metadata.jsonl", '{"file_name": "0.png", "text": 1.50}', "Put it in quotes"),
        ("metadata.csv", "0.png,1.50\n1.png,2.50\n", "needs a header"),
        ("metadata.csv", "0.png,TOTAL\n1.png,CASH\n", "needs a header"),
        ("metadata.csv", "file_name,text\nother.png,a\n", "names any image"),
        ("metadata.xlsx", "", "as CSV UTF-8"),
    ],
)
def test_a_table_that_is_in_doubt_is_refused(table, content, message, tmp_path):
    with pytest.raises(PipelineError, match=message):
        read(tmp_path, table, content)


def test_notes_beside_class_folders_leave_the_classes_alone(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        Image.new("L", (4, 4)).save(tmp_path / name / "a.png")
    (tmp_path / "notes.csv").write_text("author,year\nAda,1843\n")
    source = find_source(DataOptions(source=str(tmp_path)), None, set())
    assert source.captioned.open(tmp_path)["all"].labels("label").names == ["cat", "dog"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "file_name,txet\n0.png,a\n", "data.label_column to the one of 'txet'"),
        ("0.txt", "TOTAL", "0.txt seems to hold the text of an image"),
        ("0.gt.txt", "TOTAL", "0.gt.txt seems to hold"),
        ("gt.txt", "crops\\0.png\tTOTAL\n", "gt.txt seems to hold"),
    ],
)
def test_texts_that_would_go_unread_are_refused(name, content, message, tmp_path):
    with pytest.raises(PipelineError, match=message):
        read(tmp_path, name, content)
    assert read(tmp_path, name, content, "image", labels="none")["all"]


@pytest.mark.parametrize("content", ["Scanned in 1998.", ""])
def test_a_note_beside_images_is_no_text_of_theirs(content, tmp_path):
    assert len(read(tmp_path, "README.txt", content, "image")["all"]) == len(TEXTS)
