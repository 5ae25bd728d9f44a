import csv
import json

import pytest

from pipeline import PipelineError
from pipeline.data.options import DataOptions
from pipeline.data.sources.delimited import Delimited
from pipeline.data.sources.find import find_source
from pipeline.data.sources.tables import read_rows

ROWS = [{"text": 'a "fine" day, truly', "label": 1}, {"text": "no; not so", "label": 0}]
BODY = '"a ""fine"" day, truly",1\nno; not so,0'


def read(tmp_path, name, content, reader=None):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_rows(tmp_path / name, reader)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"a ""fine"" day, truly",1\nno; not so,0\n'),
        ("a.CSV", '\ufefftext ; label\r\n"a ""fine"" day, truly";1\r\n;\r\n\r\n"no; not so";0'),
        ("a.csv", 'Reviews of May,\n\ntext,label\n"a ""fine"" day, truly",1\nno; not so,0\n'),
        ("a.csv", ',text,label\n0,"a ""fine"" day, truly",1\n1,no; not so,0\n'),
        ("a.tsv", 'text\tlabel\na "fine" day, truly\t1\nno; not so\t0\n'),
        ("a.tsv", 'text\tlabel\n"a ""fine"" day, truly"\t1\nno; not so\t0\n'),
        ("a.csv", f"Details,Values\ntext,label\n{BODY}"),
        ("a.csv", f"Reviews, May, 2024\ntext,label\n{BODY}"),
        ("a.csv", f"Sentiment\ntext,label\n{BODY}"),
        ("a.csv", f"text,label\n,-\n{BODY}"),
        ("a.csv", f"text,label\n(words),class\n{BODY}"),
        ("a.csv", f"text,label\n{BODY}\nTotal,1"),
        ("a.csv", f"text,label\n{BODY}\nCount:,2"),
        ("a.csv", "text,label\n" + BODY.replace("\n", "\ntext,label\n")),
        ("a.csv", 'text|label\na "fine" day, truly|1\nno; not so|0\n'),
        ("a.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", json.dumps(ROWS, indent=1)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_every_spelling_gives_the_same_rows(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


def test_a_stray_quote_in_a_tsv_swallows_no_row(tmp_path):
    rows = read(tmp_path, "a.tsv", 'text\tlabel\n" opens\t1\nplain\t0\ncloses "\t1\n')
    assert [row["text"] for row in rows] == ['" opens', "plain", 'closes "']


def test_columns_without_a_header(tmp_path):
    assert read(tmp_path, "a.csv", "A b.;C d.;4,5\nE f.;G.;1")[0] == {
        "column_1": "A b.",
        "column_2": "C d.",
        "score": 4.5,
    }
    assert read(tmp_path, "a.tsv", "1\t7\t\tab\n0\t\t2\tcd")[1] == {
        "label": 0,
        "column_2": None,
        "column_3": 2,
        "column_4": "cd",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,1\nb, c,0\nd,1", "line 3 has 3 fields"),
        ("a.csv", 'text,label\n"a,1\nb,0\n"c,1\nd,0', "a quote in line 2"),
        ("a.json", '{"data": [{"paragraphs": [{"qas": [{"question": "?"}]}]}]}', "no 'context'"),
        ("a.csv", "text;score\na;1.400\nb;950", "1.400 in column 'score' may"),
        ("a.csv", "said;price\na;2,5\nb;12.000", "12.000 in column 'price' may"),
        ("a.csv", "text,text\na,b", "two columns"),
        ("a.csv", "text\ncafé".encode("cp1252"), "UTF-8"),
        ("a.jsonl", '{"a": 1}\n{"a":', "line 2"),
        ("a.json", '{"a": 1}', "an object for each row"),
    ],
)
def test_ambiguous_or_broken_tables_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(PipelineError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_unusual_headers_and_numbers_are_not_misread(tmp_path):
    rows = read(tmp_path, "a.csv", 'text,Time taken in seconds\nhi,"1,234"')
    assert rows == [{"text": "hi", "Time taken in seconds": "1,234"}]
    assert read(tmp_path, "a.csv", 'text\nwell, yes\n"no, not"\nah, so')[1] == {"text": "no, not"}


@pytest.mark.parametrize(
    ("content", "last", "count"),
    [
        ("text,label\ngood,1\nfine,1\nbad,0\ntotal,0", {"text": "total", "label": 0}, 4),
        ("text,label\ngood,1\nbad,0\nmean,0", {"text": "mean", "label": 0}, 3),
        ("text,label\ngood,1\nbad,0\nmean,1", {"text": "mean", "label": 1}, 3),
        ("text,label\ngood,1\nfine,1\nAverage,1", {"text": "Average", "label": 1}, 3),
        ("text,label\ngood,2\nbad,0\ncount,2", {"text": "count", "label": 2}, 3),
        ("text,label\nso so,n/a\ngood,1\nodd,NaN", {"text": "odd", "label": None}, 3),
        ("text,label\n,0\ngood,1\nn/a,1", {"text": "n/a", "label": 1}, 3),
        ("text,\ngood,\nbad,", {"text": "bad"}, 2),
        ("said,kind\nwhy,question\nhow,question", {"said": "how", "kind": "question"}, 2),
    ],
)
def test_samples_are_not_taken_for_titles_units_or_totals(tmp_path, content, last, count):
    rows = read(tmp_path, "a.csv", content)
    assert (rows[-1], len(rows)) == (last, count)


@pytest.mark.parametrize(
    ("content", "first", "note"),
    [
        ("What the buyer said of it,Stars that were given\nok,1\nno,0", ["ok", 1], "for a header"),
        ("A b.;C d.;4,5\nE f.;G.;1,0", ["A b.", "C d.", 4.5], None),
        ("What the buyer said,Mood\na,up\nb,up\nc,down\nd,down", ["a", "up"], "for a header"),
        ("good day,up\nbad,down\nfine,up", ["good day", "up"], None),
        ("why,question\nso,reply\nhow,question", ["why", "question"], None),
        ("It is a dog.,n/a\nIt is not.,1", ["It is a dog.", None], None),
        ("It is a dog.,#REF!\nIt is not.,1", ["It is a dog.", "#REF!"], "taken for data"),
        ("text,label\na,NA\nb,+1", ["a", None], None),
        ("text,label\na,\u0661\nb,0", ["a", 1], None),
        ("text,a,b,c\nhi,0x1f,12e45678,inf", ["hi", "0x1f", "12e45678", "inf"], None),
        ("good,0.5\nbad,0.25", ["good", 0.5], None),
        ("good day\nbad day", ["bad day"], "first row was taken for a header"),
        ("What the buyer said\nbad day", ["What the buyer said"], "taken for data"),
        ("good,\nbad,0\nfine,1", ["bad", 0], "taken for a title"),
        ("text,label\na,1\nb,1\nc,0\nSum,2", ["a", 1], "last row sums up"),
        ("text,label\n007,01\n1.50,00", ["007", 1], None),
        ("text,label\n1.50,1\n1e3,0\nnull,1", ["1.50", 1], None),
        ("code,label\n007,1\n42,0", ["007", 1], None),
        ("007,1\n042,0", ["007", 1], None),
        ("text;score\na;1.400\nb;0.250", ["a", 1.4], None),
        ("text;label;price\na;1;1.400", ["a", 1, 1.4], "read as a decimal"),
        ('label, text\n1, "so, yes"\n0, no', [1, "so, yes"], None),
    ],
)
def test_the_first_sample_is_right_or_the_doubt_is_noted(tmp_path, content, first, note):
    reader = Delimited()
    assert [*read(tmp_path, "a.csv", content, reader)[0].values()] == first
    assert [note in text for text in reader.notes] == ([True] if note else [])


def test_the_recipes_names_settle_the_header_and_the_text(tmp_path):
    reader = Delimited(["what the buyer said"])
    rows = read(tmp_path, "a.csv", "What the buyer said\n1.50\n2", reader)
    assert (rows[0], reader.notes) == ({"What the buyer said": "1.50"}, [])


def test_a_cell_may_be_long(tmp_path):
    text, limit = "so, so\n" * 30_000 + "end", csv.field_size_limit()
    rows = read(tmp_path, "a.csv", f'text,label\n"{text}",1\nb,0')
    assert rows == [{"text": text, "label": 1}, {"text": "b", "label": 0}]
    assert csv.field_size_limit() == limit


def test_files_are_named_by_split_and_strays_are_ignored(tmp_path):
    folder = tmp_path / "data"
    (folder / "cache").mkdir(parents=True)
    for name in (
        "Train.csv",
        "pairs-en-dev.csv",
        "other.csv",
        "info.json",
        "plot.png",
        "cache/0.npz",
    ):
        (folder / name).write_text("text\na")
    source = find_source(DataOptions(source=str(folder)), None, ignored={folder / "cache"})
    assert set(source.open(tmp_path)) == {"train", "dev", "other"}


@pytest.mark.parametrize("top", ["text;label", "words;price", "Title\ntext;label"])
def test_the_header_decides_between_a_semicolon_and_decimal_commas(tmp_path, top):
    rows = read(tmp_path, "a.csv", top + "".join(f"\nrow {n};{n},34" for n in range(100)))
    assert list(rows[0].values()) == ["row 0", 0.34]
