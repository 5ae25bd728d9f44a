"""Takes a tiny model of each modality through ``run``, ``predict`` and ``package``.

``make check-install`` runs this file in a new environment that holds only the built wheel and what
that requires. So it needs no test library. It works under Windows' rule for open files, and with
an ASCII locale and standard output in cp1252.
"""

import contextlib
import io
import json
import os
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import sentencepiece
import soundfile
import timm
import torch
import transformers as hf
from PIL import Image

import pipeline
from pipeline.cli import main

windows_rule = runpy.run_path(str(Path(__file__).with_name("windows.py")))["windows_rule"]

WORDS = ["größe", "naïve", "猫", *(f"w{number}" for number in range(20))]
CLASSES = ["süß", "苦"]
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
SMALL |= {"num_attention_heads": 2}
random = np.random.default_rng(0)


def text():
    return " ".join(random.choice(WORDS, 6))


def pictures(folder):
    for number in range(12):
        (place := folder / "data" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(
            place / f"{number}.png"
        )
    return {"source": "data"}, str(folder / "data/0/0.png")


def table(folder, **columns):
    rows = ({name: make() for name, make in columns.items()} for _ in range(12))
    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
    (folder / "data.jsonl").write_text("\n".join(lines), "utf-8")
    return {"source": "data.jsonl"}, text()


def save_tokenizer(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    hf.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    return len(words)


def image_classifier(folder):
    config = hf.ViTConfig(image_size=16, patch_size=8, num_labels=2, **SMALL)
    hf.ViTForImageClassification(config).save_pretrained(folder / "model")
    hf.ViTImageProcessor(size=16).save_pretrained(folder / "model")
    return pictures(folder)


def convolutional_network(folder):
    model = timm.create_model("test_resnet", num_classes=2)
    timm.models.save_for_hf(model, folder / "model", safe_serialization=True)
    return pictures(folder)


def detector(folder):
    sizes = {"image_size": [32, 32], "patch_size": 16, "num_detection_tokens": 4}
    config = hf.YolosConfig(id2label=dict(enumerate(CLASSES)), **sizes, **SMALL)
    hf.YolosForObjectDetection(config).save_pretrained(folder / "model")
    hf.YolosImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder / "model")
    found, box = pictures(folder), {"bbox": [4, 4, 16, 16]}
    sides = {"width": 32, "height": 32}
    coco = {
        "images": [{"id": n, "file_name": f"{n % 2}/{n}.png", **sides} for n in range(12)],
        "annotations": [{"id": n, "image_id": n, "category_id": n % 2, **box} for n in range(12)],
        "categories": [{"id": number, "name": name} for number, name in enumerate(CLASSES)],
    }
    (folder / "data/_annotations.coco.json").write_text(json.dumps(coco), "utf-8")
    return found


def segmenter(folder):
    sizes = {"hidden_sizes": [16], "depths": [1], "num_attention_heads": [1], "sr_ratios": [2]}
    config = hf.SegformerConfig(num_encoder_blocks=1, id2label=dict(enumerate(CLASSES)), **sizes)
    hf.SegformerForSemanticSegmentation(config).save_pretrained(folder / "model")
    hf.SegformerImageProcessor(size=32).save_pretrained(folder / "model")
    found = pictures(folder)
    for file in [*folder.glob("data/*/*.png")]:
        Image.fromarray(random.random((32, 32)) < 0.5).save(file.with_stem(f"{file.stem}_mask"))
    return found


def two_towers(folder):
    size = save_tokenizer(folder / "model")
    texts = {"vocab_size": size, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    parts = {"text_config": SMALL | texts, "vision_config": SMALL | {"image_size": 32}}
    hf.CLIPModel(hf.CLIPConfig(projection_dim=16, **parts)).save_pretrained(folder / "model")
    hf.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder / "model")
    return pictures(folder)[0] | {"label_map": {"0": "cat", "1": "dog"}}, text()


def text_classifier(folder):
    size = save_tokenizer(folder / "model")
    config = hf.BertConfig(vocab_size=size, id2label=dict(enumerate(CLASSES)), **SMALL)
    hf.BertForSequenceClassification(config).save_pretrained(folder / "model")
    return table(folder, text=text, label=lambda: random.choice(CLASSES))


def text_embedder(folder):
    from sentence_transformers import SentenceTransformer

    size = save_tokenizer(folder / "base")
    hf.BertModel(hf.BertConfig(vocab_size=size, **SMALL)).save_pretrained(folder / "base")
    SentenceTransformer(str(folder / "base")).save(str(folder / "model"), create_model_card=False)
    return table(folder, text=text)


def speech_recognizer(folder):
    (model := folder / "model").mkdir()
    symbols = {symbol: index for index, symbol in enumerate(["<pad>", "<unk>", *"|abä"])}
    (model / "vocab.json").write_text(json.dumps(symbols), "utf-8")
    hf.Wav2Vec2CTCTokenizer(str(model / "vocab.json")).save_pretrained(model)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(model)
    layers = {"conv_dim": [16, 16], "conv_stride": [20, 16], "conv_kernel": [20, 16]}
    config = hf.Wav2Vec2Config(vocab_size=6, num_conv_pos_embeddings=4, **layers, **SMALL)
    hf.Wav2Vec2ForCTC(config).save_pretrained(model)
    (folder / "data").mkdir()
    for number in range(12):
        soundfile.write(folder / f"data/{number}.flac", random.normal(0, 0.1, 8000), 22050)
    lines = ["file_name,text", *(f"{number}.flac,ab bä" for number in range(12))]
    (folder / "data/metadata.csv").write_text("\n".join(lines), "utf-8")
    return {"source": "data"}, str(folder / "data/0.flac")


def translator(folder):
    (model := folder / "model").mkdir()
    pieces = io.BytesIO()
    options = {"model_type": "word", "vocab_size": 20, "minloglevel": 2}
    sentences = (text() for _ in range(50))
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=pieces, **options
    )
    for name in ("source.spm", "target.spm"):
        (model / name).write_bytes(pieces.getvalue())
    symbols = ["</s>", "<unk>", "<pad>", *(f"▁{word}" for word in WORDS)]
    (model / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(symbols)}), "utf-8")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{part}_{key}": x for part in ("encoder", "decoder") for key, x in sizes.items()}
    ids = {"pad_token_id": 2, "decoder_start_token_id": 2, "vocab_size": len(symbols)}
    config = hf.MarianConfig(d_model=32, max_position_embeddings=32, **ids, **sizes)
    hf.MarianMTModel(config).save_pretrained(model)
    return table(folder, text=text, target=text)


def image_reader(folder):
    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 64}
    sizes |= {"vocab_size": save_tokenizer(folder / "model"), "max_position_embeddings": 32}
    parts = hf.ViTConfig(image_size=16, patch_size=8, **SMALL), hf.TrOCRConfig(d_model=32, **sizes)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    hf.VisionEncoderDecoderModel(config).save_pretrained(folder / "model")
    hf.ViTImageProcessor(size=16).save_pretrained(folder / "model")
    found = pictures(folder)
    lines = ["file_name,text", *(f"{n % 2}/{n}.png,{text()}" for n in range(12))]
    (folder / "data/metadata.csv").write_text("\n".join(lines), "utf-8")
    return found


def arrays(folder):
    layers = [torch.nn.Linear(32, 64), torch.nn.ReLU(), torch.nn.Linear(64, 3)]
    example, names = (torch.zeros(1, 32),), {"input_names": ["x"]}
    model = torch.nn.Sequential(*layers).eval()
    torch.onnx.export(model, example, folder / "model.onnx", verbose=False, **names)
    np.savez(folder / "data.npz", x=random.normal(size=(24, 32)).astype(np.float32))
    np.savez(folder / "one.npz", x=np.ones(32, np.float32))
    return {"source": "data.npz"}, str(folder / "one.npz")


def command(*words):
    """Run the command in this process, and return its exit code and standard output."""
    sys.argv = ["pipeline", *map(str, words)]
    out = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    with contextlib.redirect_stdout(out):
        try:
            main()
        except SystemExit as stop:
            return stop.code, out.buffer.getvalue().decode("cp1252")


def check(build, folder):
    folder.mkdir()
    os.chdir(folder)
    data, item = build(folder)
    model = next(path.name for path in folder.glob("model*"))
    recipe = {"model": f"./{model}", "data": data, "latency": {"runs": 2, "warmup": 0}}
    Path("recipe.json").write_text(json.dumps(recipe), "utf-8")
    os.environ["TMPDIR"] = tempfile.tempdir = tempfile.mkdtemp(dir=folder)
    with windows_rule():
        # Random weights may well miss a goal. Anything but a verdict is a fault.
        for _ in ("built", "replaced"):
            assert command("run", "recipe.json", "--output", "out")[0] in (0, 1, 3)
        code, printed = command("compare", "out", "out")
        assert (code, "->" in printed) == (0, True), printed
        assert command("predict", "out", item)[0] == 0
        assert command("package", "out", "--output", "hub", "--allow-failed")[0] == 0
        results = [command("predict", place, item, "--json") for place in ("out", "hub")]
    assert results[0] == results[1] and len(json.loads(results[0][1])) == 1, results
    Path("case.json").write_text(json.dumps([item, json.loads(results[0][1])]), "utf-8")
    assert list(Path("hub/onnx").glob("*_quantized.onnx"))
    left = [*Path("cache").glob("*/*.draft"), *Path(tempfile.tempdir).rglob("*")]
    assert not [path for path in left if path.is_file() or path.suffix == ".draft"], left


if __name__ == "__main__":
    assert "site-packages" in pipeline.__file__ or sys.argv[1:], "This is not an installed package."
    warnings.filterwarnings("error", category=EncodingWarning, module="pipeline")
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    builders = [image_classifier, convolutional_network, detector, text_classifier, text_embedder]
    builders += [speech_recognizer, translator, image_reader, two_towers, segmenter, arrays]
    chosen = [build for build in builders if build.__name__ in sys.argv[1:]] or builders
    # check_runtime.py goes on with what is left in this folder.
    with tempfile.TemporaryDirectory() as scratch:
        (root := Path(os.environ.get("KEEP", scratch)).resolve()).mkdir(exist_ok=True)
        for build in chosen:
            check(build, root / build.__name__)
            print(f"{build.__name__}: ok", flush=True)
        os.chdir(Path(scratch).parent)
