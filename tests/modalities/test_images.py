"""Images as people have them give the tensors of their clean form, or a message with their name."""

import io
import json
import shutil
import struct
import zlib

import datasets
import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo, putchunk

from pipeline import PipelineError
from pipeline.data.sources.image_columns import ImageColumns
from pipeline_runtime.modalities.image import ImageReader
from pipeline_runtime.preprocessing.pixels import eight_bit, from_integers, scaling, with_channels
from tests.small import Small, picture

HOOKS = """
import numpy as np
from olive.data.registry import Registry as Olive

def sample(row):
    image = row["image"].crop((0, 0, 4, 4)).convert("RGB")
    return np.asarray(image).transpose(2, 0, 1), row["label"]

Registry.register_pre_process("own")(lambda rows: map(sample, rows.shuffle(seed=1)))
Olive.register_pre_process("olive")(lambda rows: [*map(sample, rows)])

@Registry.register_pre_process
def deep(rows):
    return ((np.stack([np.asarray(row["image"])] * 3), row["label"]) for row in rows)
"""


@pytest.fixture
def small(tmp_path):
    return Small(tmp_path)


def saved(image, kind="png", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


def scaled(grey, factor, dtype, kind):
    return saved(Image.fromarray((np.asarray(grey) * float(factor)).astype(dtype)), kind)


def see_through(image):
    image = image.copy()
    image.putalpha(100)
    return saved(image)


# The clean form's mode, and the same picture in another form.
FORMS = [
    ("L", saved),
    ("L", lambda grey: scaled(grey, 257, "u2", "png")),
    ("L", lambda grey: scaled(grey, 257, ">u2", "tiff")),
    ("L", lambda grey: scaled(grey, 257, "i4", "tiff")),
    ("L", lambda grey: scaled(grey, 1 / 255, "f4", "tiff")),
    ("L", see_through),
    ("RGB", see_through),
    ("RGB", lambda image: saved(image.convert("RGBA"))),
    ("RGB", lambda image: saved(image.convert("CMYK"), "tiff")),
    ("RGB", lambda image: saved(image.quantize())),
    ("RGB", lambda image: saved(image.quantize(), transparency=bytes(range(16)))),
    ("RGB", turned),
]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("hook", [None, "own", "olive"])
def test_every_form_gives_the_tensors_of_the_clean_one(small, hook):
    for index, (mode, _) in enumerate(FORMS):
        picture(index).convert(mode).convert("RGB").save(small.path(index))
    clean, rows = small.samples({"pre_process": hook}, HOOKS), []
    for index, (mode, form) in enumerate(FORMS):
        small.path(index).unlink()
        content = form(picture(index).convert(mode))
        small.path(index).with_suffix(".JPEG").write_bytes(content)
        rows.append({"image": {"bytes": content, "path": None}, "label": index % 6})
    assert small.samples({"pre_process": hook}, HOOKS) == clean

    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    table.to_parquet(file := str(small.folder / "rows.parquet"))
    elsewhere = {"data": {"source": str(small.images)}}
    data = {"source": file, "calibration": elsewhere, "pre_process": hook}
    assert sorted(small.samples(data, HOOKS)) == sorted(clean)


def test_a_hook_gets_deep_images_whole_and_a_warning(small):
    for index in range(12):
        small.path(index).write_bytes(scaled(picture(index).convert("L"), 257, "u2", "png"))
    inputs = small.inputs({"pre_process": "deep"}, HOOKS)
    assert inputs.evaluation.data.store[0].arrays["pixel_values"].max() > 255
    assert any("more than 8 bits" in text and ".png" in text for text in inputs.warnings())


@pytest.mark.parametrize("white", [1, 255])
def test_floats_may_overshoot_black_and_white(white):
    image = Image.fromarray(np.array([[-0.02, 0.2, 1.02]], "f4") * white)
    assert np.asarray(eight_bit(image)).tolist() == [[0, 51, 255]]


def test_values_of_no_known_range_are_refused(small):
    standardized = Image.fromarray(np.linspace(-2, 2, 16, dtype="f4").reshape(4, 4))
    small.path(3).write_bytes(saved(standardized, "tiff"))
    with pytest.raises(PipelineError, match=r"black and white are unknown.*'3\.png'"):
        small.inputs()


def with_significant_bits(values, bits):
    (chunks := PngInfo()).add(b"sBIT", bytes([bits]))
    return saved(Image.fromarray(values), pnginfo=chunks)


def colours_of_16_bits(values, *chunks):
    """Pillow cannot write such a PNG."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", *values.shape[::-1], 16, 2, 0, 0, 0)
    file = io.BytesIO()
    for chunk in ((b"IHDR", header), *chunks, (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        putchunk(file, *chunk)
    return b"\x89PNG\r\n\x1a\n" + file.getvalue()


TWELVE = np.array([[0, 819, 4095]], "u2")
BRIGHT, DARK = [0, 51, 255], [0, 3, 15]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (saved(Image.fromarray(TWELVE)), None),
        (saved(Image.fromarray(TWELVE // 32)), None),
        (saved(Image.fromarray(TWELVE), "tiff"), None),
        (saved(Image.fromarray(TWELVE.astype("i4")), "tiff"), None),
        (saved(Image.fromarray(TWELVE.astype("f4")), "tiff"), None),
        (colours_of_16_bits(TWELVE), None),
        (colours_of_16_bits(TWELVE, (b"sBIT", b"\x10" * 3)), DARK),
        (colours_of_16_bits(TWELVE * 16), BRIGHT),
        (saved(Image.fromarray(TWELVE * 16)), BRIGHT),
        (saved(Image.fromarray(TWELVE * 0)), [0, 0, 0]),
        (with_significant_bits(TWELVE, 16), DARK),
        (with_significant_bits(TWELVE, 12), BRIGHT),
        (with_significant_bits(TWELVE * 16, 12), BRIGHT),
        (with_significant_bits(TWELVE // 16 * 16, 12), DARK),
        (saved(Image.fromarray(TWELVE), "tiff", tiffinfo={281: 4095}), BRIGHT),
        (saved(Image.fromarray(TWELVE), "tiff", tiffinfo={281: 65535, 274: 4}), DARK),
        (b"P5 3 1 4095 " + TWELVE.astype(">u2").tobytes(), BRIGHT),
        (b"P5 3 1 4095 " + (TWELVE // 17).astype(">u2").tobytes(), DARK),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else str(value),
)
def test_twelve_bits_in_sixteen_are_read_by_their_file_or_refused(content, expected, tmp_path):
    (file := tmp_path / "picture").write_bytes(content)
    reader, column = ImageReader(), ImageColumns().feature(datasets.Image())
    for read in (
        lambda: reader.row_of(content)["image"],
        lambda: reader.row_of(reader.detached(Image.open(file)))["image"],
        lambda: column.decode_example({"bytes": content, "path": None}),
        lambda: column.decode_example({"bytes": None, "path": str(file)}),
    ):
        if expected is None:
            with pytest.raises(PipelineError, match="black and white are unknown"):
                with_channels(read(), 1)
        else:
            assert np.asarray(with_channels(read(), 1)).tolist() == [expected]


def test_an_array_of_twelve_bits_is_refused_and_a_dark_part_of_a_picture_is_not():
    with pytest.raises(PipelineError, match="black and white are unknown"):
        from_integers(TWELVE)
    whole = scaling(Image.fromarray(np.array([[1024, 65535]], "u2")))
    assert whole.crop((0, 0, 1, 1)).convert("L").getpixel((0, 0)) == 4
    fractions = whole.convert("F").point(lambda value: value / 65535)
    assert np.asarray(fractions.convert("L")).tolist() == [[4, 255]]


def test_stray_files_and_loops_change_nothing(small):
    clean = small.samples()
    for stray in (".DS_Store", "val/1/._1.png", "val/1/Thumbs.db", "__MACOSX/val/1/1.png", "a.txt"):
        (small.images / stray).parent.mkdir(parents=True, exist_ok=True)
        (small.images / stray).write_text("stray")
    links = {"val/1/up": "../..", "val/1/here": ".", "val/out": "../..", "val/old.txt": "gone"}
    for link, target in links.items():
        (small.images / link).symlink_to(target)
    assert small.samples() == clean

    shutil.move(small.images / "val/2", small.folder / "moved")
    (small.images / "val/2").symlink_to(small.folder / "moved")
    assert small.samples() == clean
    shutil.rmtree(small.folder / "moved")
    with pytest.raises(PipelineError, match="val/2 leads nowhere"):
        small.inputs()


def test_pictures_in_other_formats_are_named(small):
    def left_out(**data):
        return next(text for text in small.inputs(data).warnings() if "left out" in text)

    small.path(1).rename(small.path(1).with_suffix(".HEIC"))
    assert "'val/1/*.heic (1)'" in left_out()
    small.path(7).rename(small.path(7).with_suffix(".heic"))
    with pytest.raises(PipelineError, match=r"only images .*'val/1/\*\.heic \(2\)'.*Convert"):
        small.inputs()
    for index in (2, 8):
        small.path(index).rename(small.path(index).with_suffix(".pdf"))
    assert "'val/1/*.heic (2)', 'val/2/*.pdf (2)'" in left_out(skip_unreadable=True)


def huge_header():
    """Says that it has 400 million pixels, and holds 16."""
    png = saved(picture(0))
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


DAMAGE = {
    "cannot identify": lambda path: path.write_text("<html>Not found</html>"),
    "UnidentifiedImageError": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(saved(picture(0).resize((99, 99)), "jpeg")[:-200]),
    "exceeds limit of 178956970 pixels": lambda path: path.write_bytes(huge_header()),
    "No such file": lambda path: (path.unlink(), path.symlink_to("gone.png")),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_unreadable_image_is_named(small, cause):
    DAMAGE[cause](small.path(7))
    with pytest.raises(PipelineError, match=rf"image \S*val/1/7\.png: .*{cause}.*skip_unreadable"):
        small.inputs()


def test_skipped_images_are_counted_and_named_in_every_report(small):
    clean, damaged = small.samples(), [0, 5, 7, 11, 14]
    for index, damage in zip(damaged, DAMAGE.values(), strict=True):
        damage(small.path(index))
    data = {"skip_unreadable": True, "evaluation": {"size": 12}}
    left = small.samples(data)
    assert left == [sample for sample in clean if sample in left]
    for _ in ("computed", "cached"):
        report = small.run(data, passes=["quantize"])
        assert (report.data.calibration.n, report.data.evaluation.n) == (5, len(left)) == (5, 8)
        assert not any("exist" in warning for warning in report.warnings)
    assert json.loads((small.folder / "out/report.json").read_text())["data"]["skipped_images"] == 5
    for name in ("report.json", "report.md", "report.html"):
        text = (small.folder / "out" / name).read_text()
        assert all(f"/{index}.png" in text for index in damaged)
    with pytest.raises(PipelineError, match="cannot read the image"):
        small.inputs()

    for index in range(12):
        small.path(index).write_bytes(b"")
    with pytest.raises(PipelineError, match="no image can be read"):
        small.inputs(data)


def test_an_empty_image_cell_is_named_by_its_row(small):
    table = datasets.Dataset.from_dict({"image": [picture(0), None, picture(1), picture(2)]})
    table.to_parquet(file := str(small.folder / "rows.parquet"))
    data = {"source": file, "calibration": {"data": {"source": str(small.images)}}}
    with pytest.raises(PipelineError, match=r"in row 1: .*empty.*rows\.parquet"):
        small.inputs(data)
    assert len(small.samples({**data, "skip_unreadable": True})) == 3
