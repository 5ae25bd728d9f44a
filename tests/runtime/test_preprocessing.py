"""Preprocessing as data gives what the libraries' own processors do, or is not used."""

from itertools import product

import numpy as np
import pytest
import transformers as hf
from PIL import Image
from skimage import data as photos
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from pipeline.models.describing import describe
from pipeline.models.describing.audio import audio_spec
from pipeline.models.describing.tokenizer import described_tokenizer
from pipeline.models.images import timm_processor, transformers_processor
from pipeline.models.text import fitted
from pipeline_runtime.preprocessing.chat import rendered
from pipeline_runtime.preprocessing.features import AudioFeatures
from pipeline_runtime.preprocessing.images import ImageSteps
from pipeline_runtime.preprocessing.processors import Processors
from pipeline_runtime.preprocessing.resampling import FILTERS, resampled
from pipeline_runtime.preprocessing.tokenizer import Tokenizer

RANDOM = np.random.default_rng(7)
CORPUS = ["The naïve cat doesn't sit, it naps.", "A dog runs to the 3 cats!", "Größe zählt nicht"]


def pictures():
    """Photographs, at sizes that the description was not checked on."""
    whole = Image.fromarray(photos.astronaut())
    return [whole.resize(tuple(RANDOM.integers(40, 700, 2))) for _ in range(5)]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ("ViT", "DeiT", "Bit", "CLIP", "Siglip", "Beit", "MobileNetV2")),
        *((name, {}) for name in ("ConvNext", "PoolFormer", "Levit", "RTDetr")),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("Detr", {"size": {"shortest_edge": 200, "longest_edge": 333}}),
        ("Yolos", {"size": {"shortest_edge": 200, "longest_edge": 333}}),
        (
            "Detr",
            {"size": {"max_height": 96, "max_width": 96}, "pad_size": {"height": 96, "width": 96}},
        ),
    ],
)
def test_an_image_processor_is_described(name, options):
    own = getattr(hf, f"{name}ImageProcessor")(**options)
    for theirs in (own, getattr(hf, f"{name}ImageProcessorPil")(**options)):
        ours = transformers_processor(theirs, 3)
        assert isinstance(ours, ImageSteps)
        for picture in pictures():
            np.testing.assert_allclose(ours(picture), theirs(picture)["pixel_values"][0], atol=1e-6)


@pytest.mark.parametrize("resample", FILTERS)
def test_resampling_is_torchvisions_to_the_last_bit(resample):
    import torch
    from torchvision.transforms.v2.functional import resize

    # The last two need weights in two parts, and in float64.
    sizes = [*RANDOM.integers(1, 300, (40, 2, 2)).tolist(), ((2000, 1500), (7, 90))]
    for (before, after), channels in product([*sizes, ((40, 9000), (40, 3))], (1, 3)):
        planes = RANDOM.integers(0, 256, (channels, *before), np.uint8)
        expected = resize(torch.from_numpy(planes), after, interpolation=resample)
        image = Image.merge("RGB" if channels == 3 else "L", [*map(Image.fromarray, planes)])
        np.testing.assert_array_equal(resampled(image, *after, resample), expected)


@pytest.mark.parametrize("mode", ["center", "squash"])
def test_timms_steps_are_exact(mode):
    from timm.data import create_transform

    config = {
        "input_size": (3, 61, 61),
        "crop_pct": 0.9,
        "interpolation": "bicubic",
        "crop_mode": mode,
    }
    steps, own = timm_processor(config), create_transform(**config)
    assert isinstance(steps, ImageSteps)
    for picture in pictures():
        np.testing.assert_array_equal(steps(picture), own(picture))


def test_a_processor_that_does_more_is_used_as_it_is():
    own = hf.EfficientNetImageProcessor(size=32, rescale_offset=True, include_top=True)
    process, picture = transformers_processor(own, 3), pictures()[0]
    np.testing.assert_array_equal(process(picture), own(picture)["pixel_values"][0])
    assert describe(Processors("", images=process), False).spec.needs_transformers


@pytest.mark.parametrize(
    ("name", "options"),
    [("Wav2Vec2", {}), ("Wav2Vec2", {"do_normalize": False}), ("Whisper", {"feature_size": 128})],
)
def test_a_feature_extractor_is_described(name, options):
    own = getattr(hf, f"{name}FeatureExtractor")(**options)
    ours, key = AudioFeatures(audio_spec(own)), own.model_input_names[0]
    wave = (np.sin(np.arange(23456) ** 1.3 / 99) + RANDOM.normal(0, 0.01, 23456)).astype(np.float32)
    expected = own(wave, sampling_rate=16000)[key]
    np.testing.assert_allclose(ours(wave, 16000, False)[key], expected, atol=2e-4)


def test_other_audio_features_are_not():
    assert audio_spec(hf.SeamlessM4TFeatureExtractor()) is None
    assert audio_spec(hf.WhisperFeatureExtractor(dither=0.1)) is None


def trained(kind, **options):
    special = ["<pad>", "<s>", "</s>", "<unk>"]
    if kind == "pieces":
        core, trainer = (
            Core(models.Unigram()),
            trainers.UnigramTrainer(special_tokens=special, unk_token="<unk>"),
        )
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    else:
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        core, trainer = (
            Core(models.BPE()),
            trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet),
        )
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    core.train_from_iterator(CORPUS, trainer)
    core.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
    )
    marks = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), special, strict=True))
    return fitted(hf.PreTrainedTokenizerFast(tokenizer_object=core, **marks, **options), {}, None)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bytes", {}),
        (
            "bytes",
            {"padding_side": "left", "truncation_side": "left", "split_special_tokens": True},
        ),
        ("pieces", {"clean_up_tokenization_spaces": True}),
    ],
)
def test_a_tokenizer_is_described(kind, options):
    own = trained(kind, **options)
    ours, words = (
        Tokenizer(*described_tokenizer(own, True)),
        [*" ".join(CORPUS).split(), "</s>", "."],
    )
    for _ in range(30):
        texts = [
            " ".join(RANDOM.choice(words, RANDOM.integers(9))) for _ in range(RANDOM.integers(1, 3))
        ]
        call = {
            "truncation": True,
            "max_length": int(RANDOM.integers(6, 30)),
            "padding": "max_length",
        }
        found = ours(*texts, return_token_type_ids=True, **call)
        assert found == dict(own(*texts, return_token_type_ids=True, **call))
        assert ours.decode(found["input_ids"], True) == own.decode(found["input_ids"], True)


def test_a_tokenizer_that_does_more_is_not(monkeypatch):
    assert described_tokenizer(fitted(hf.ByT5Tokenizer(), {}, None), True) is None
    own, plain = trained("bytes"), hf.PreTrainedTokenizerFast.__call__
    monkeypatch.setattr(
        type(own), "__call__", lambda self, x, *a, **k: plain(self, str(x).lower(), *a, **k)
    )
    assert described_tokenizer(own, False) is None


def test_a_chat_is_written_as_transformers_writes_it():
    template = """{{ bos_token }}{% set seen = namespace(n=0) %}
    {% for m in messages %}
        {% if not m.content %}{% continue %}{% endif %}
        {% set seen.n = seen.n + 1 %}
        {%- generation %}{{ seen.n }} {{ dict(a=m.content) | tojson }}{% endgeneration %}
    {% endfor %}{% if add_generation_prompt and tools is none %}Go{% endif %}"""
    own = trained("bytes", chat_template=template)
    ours = Tokenizer(*described_tokenizer(own, True))
    chat = [{"role": "user", "content": text} for text in ("<ä> {{ 1 }}", "", "b")]
    options = {"add_generation_prompt": True, "tokenize": False}
    assert ours.apply_chat_template(chat, **options) == own.apply_chat_template(chat, **options)


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ namespace(__html__=1) }}", "{{ m.append(1) }}"]
)
def test_a_template_cannot_leave_its_sandbox(template):
    with pytest.raises(Exception, match=r"unsafe|may not set"):
        rendered(template, m=[])
