"""Vision encoder-decoders against transformers' own generation, and their CER against jiwer's."""

import jiwer
import pytest
import torch
import transformers

import pipeline
from pipeline import PipelineError
from pipeline.data.labels.matching import tidied
from pipeline.tasks.image_to_text import error_rates
from tests.reading import DECODERS, Reading, picture, word, write

NUMBERS = range(16, 24)
QUICK = {"latency": {"runs": 1, "warmup": 0}, "report": {"diagnose": "never"}}


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return Reading(tmp_path_factory.mktemp("reader"), steps=120)


def fp32(report, metric="cer"):
    return report.stages[0].metrics[metric].value


def test_the_error_rates_are_jiwers():
    said = ["TOTAL 1.50", "150", "CAFE\u0301  NOIR", "", "GHOST", "Cash"]
    meant = ["Total 1.50", "1.50", "café noir", "007", "", "Cash"]
    said, meant = ([*map(tidied, texts)] for texts in (said, meant))
    found = {name: x.function(x.table) for name, x in error_rates(said, meant).items()}
    lower = [[text.lower() for text in texts] for texts in (meant, said)]
    expected = {"cer": jiwer.cer(*lower), "cased_cer": jiwer.cer(meant, said)}
    assert found == pytest.approx(expected | {"wer": jiwer.wer(*lower)})
    # A missing point, three missing digits and five letters too many.
    assert found["cer"] == 9 / 30


def test_a_model_and_its_data_are_recipe_enough(reader, cli):
    texts = {n: word(n) for n in NUMBERS} | {16: "", 17: "007"}
    write(reader.folder / "data/validation", NUMBERS, texts.get)
    limits = [{"metric": "cased_cer", "of": "change", "max": 0.5}]
    report = reader.run(passes=["optimize", "quantize"], goals={"limits": limits})
    assert [goal.verdict for goal in report.goals if "cased_cer" in goal.name] == ["pass"]
    write(reader.folder / "data/validation", NUMBERS)
    own = [reader.read(n) for n in NUMBERS]
    assert report.task == "image-to-text" and report.stages[0].metrics["cer"].n == len(NUMBERS)
    assert 0 < fp32(report, "cased_cer") == pytest.approx(jiwer.cer([*texts.values()], own))

    model = pipeline.load(out := reader.folder / "out")
    assert model.predict([*map(picture, NUMBERS)]) == own
    assert model.predict([picture(18)], num_beams=3) == [reader.read(18, num_beams=3)]
    pieces = [*model.stream(picture(18))]
    assert "".join(pieces) == own[2] and len(pieces) > 1
    assert own[2] in cli("predict", str(out), str(reader.folder / "data/validation/18.png"))[1]

    assert cli("package", str(out), "--output", str(package := reader.folder / "package"))[0] == 0
    assert 'pipeline_tag: "image-to-text"' in (package / "README.md").read_text("utf-8")
    assert pipeline.load(package).predict([picture(18)]) == own[2:3]


def test_a_task_that_calls_one_graph_is_refused(reader):
    with pytest.raises(pipeline.PipelineError, match=r"'image-to-text', and cannot .* 'custom'"):
        reader.run(task="custom")


@pytest.mark.slow
@pytest.mark.parametrize("decoder", [*DECODERS][1:])
def test_it_writes_what_transformers_does(decoder, tmp_path):
    model = Reading(tmp_path, decoder, samples=2)
    model.run(passes=["optimize"])
    loaded, images = pipeline.load(tmp_path / "out"), [*map(picture, NUMBERS)]
    for options in ({}, {"num_beams": 3}):
        said = loaded.predict(images, **options)
        assert said == [model.read(n, **options) for n in NUMBERS] and any(said)


def test_texts_of_other_images_cannot_pass(reader):
    data = write(reader.folder / "shuffled", range(16, 48), lambda number: word(number + 1))
    report = reader.run({"source": str(data)})
    assert report.verdict == "inconclusive"
    assert "against the texts of other images" in report.model_dump_json()


def test_a_table_alone_is_no_source(reader):
    with pytest.raises(PipelineError, match="name the folder of the images"):
        reader.run({"source": str(reader.folder / "data/train/metadata.csv")})


def samples_as(form, reader):
    for number in range(16, 32):
        tensors = {name: x[0] for name, x in reader.batch([number]).items()}
        pixels, labels = tensors.values()
        yield {
            "teacher forcing": tensors | {"decoder_input_ids": labels.roll(1).clamp(min=2)},
            "tensors": (pixels, labels),
            "pixels and a text": {"pixel_values": pixels, "text": word(number)},
            "pictures": (picture(number), word(number)),
        }[form]


@pytest.mark.parametrize(
    "form",
    [
        "teacher forcing",
        "pixels and a text",
        "pictures",
        pytest.param("tensors", marks=pytest.mark.slow),
    ],
)
def test_a_live_module_generates_whatever_its_loader_gives(form, reader, tmp_path):
    class Tuned(transformers.VisionEncoderDecoderModel):
        pass

    kind = Tuned if form == "tensors" else transformers.VisionEncoderDecoderModel
    module, rows = kind.from_pretrained(reader.folder / "model"), [*samples_as(form, reader)]
    data = rows if form == "pictures" else torch.utils.data.DataLoader(rows, batch_size=4)
    places = {"output": tmp_path / "out", "cache": reader.folder / "cache"}
    report = pipeline.run(module, data=data, overrides={"passes": ["export"], **QUICK}, **places)
    assert report.task == "image-to-text" and report.stages[0].metrics["cer"].n == 8
    assert fp32(report) < 0.1
    image = picture(18) if form == "pictures" else reader.batch([18])["pixel_values"][0].numpy()
    assert pipeline.load(tmp_path / "out").predict([image]) == [reader.read(18)]


def test_a_live_module_that_cannot_be_made_to_write_is_refused(reader, tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.ocr = reader.module

        def forward(self, pixel_values, decoder_input_ids):
            return self.ocr(pixel_values, decoder_input_ids).logits

    data = torch.utils.data.DataLoader([*samples_as("teacher forcing", reader)], batch_size=4)
    for module, message in ((Wrapper(), r"Pass its \.ocr"), (reader.module, "no tokenizer files")):
        with pytest.raises(PipelineError, match=message):
            pipeline.run(module, data=data, output=tmp_path / "out", cache=tmp_path / "cache")


def test_init_names_the_task_and_its_data(reader, cli, tmp_path):
    assert cli("init", str(reader.folder / "model"), "--output", str(tmp_path / "r.yaml"))[0] == 0
    recipe = (tmp_path / "r.yaml").read_text()
    assert "task: image-to-text" in recipe and "file_name and text in a metadata.csv" in recipe
