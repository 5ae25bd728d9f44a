"""What is benchmarked, and against whom."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    recipe: str
    peers: tuple[str, ...]
    """The best peer comes first."""
    calibration: int = 64
    evaluation: int = 256
    batch_sizes: tuple[int, ...] = (1,)
    provider: str = "cpu"
    has_towers: bool = False


_TEXT_PEERS = ("ort-dynamic-per-channel", "ort-dynamic")
_SEARCH_PEERS = ("ort-dynamic-tuned", "ort-dynamic")

CASES = {
    "vit-base": Case(
        "recipes/vit-base.json",
        ("ort-dynamic-tuned", "ort-dynamic", "ort-static-products", "nncf-transformer", "olive"),
    ),
    "resnet-50": Case("recipes/resnet-50.json", ("ort-static-tuned", "nncf"), evaluation=500),
    "resnet-50-fast": Case("recipes/resnet-50-fast.json", ("ort-static-tuned",), 128, 1000),
    "vit-base-openvino": Case(
        "recipes/vit-base.json", ("nncf-openvino-transformer",), provider="openvino"
    ),
    "resnet-50-openvino": Case("recipes/resnet-50.json", ("nncf-openvino",), provider="openvino"),
    "mobile": Case("recipes/timm-resnet-18.json", ()),
    "sst2": Case("recipes/distilbert-sst2.json", _TEXT_PEERS, 128, 872, (1, 32)),
    "sst2-fast": Case("recipes/distilbert-sst2-fast.json", _TEXT_PEERS, 128, 872),
    "ner": Case("recipes/bert-ner.json", _TEXT_PEERS, 128, 300, (1, 32)),
    "squad": Case("recipes/distilbert-squad.json", _TEXT_PEERS, 64, 200, (1, 32)),
    "minilm": Case("recipes/minilm-stsb.json", _TEXT_PEERS, 128, 1372, (1, 32)),
    "detr": Case("recipes/detr-resnet-50.json", ("ort-mixed", "ort-dynamic-tuned"), 32, 100),
    # ``python -m benchmarks.shapes`` writes this recipe beside its data.
    "unet": Case("{data}/unet.json", ("ort-static-tuned", "nncf"), evaluation=500),
    "e5": Case("recipes/e5-scifact.json", _SEARCH_PEERS, 32, 300),
    "reranker": Case("recipes/minilm-reranker.json", _SEARCH_PEERS, 64, 100, (20,)),
    "dinov2": Case("recipes/dinov2-small.json", _SEARCH_PEERS),
    "siglip": Case("recipes/siglip-base.json", _SEARCH_PEERS, 128, has_towers=True),
    "wav2vec2": Case(
        "recipes/wav2vec2-base.json", ("ort-dynamic-tuned", "ort-dynamic"), 32, evaluation=100
    ),
    "dlrm": Case("recipes/dlrm.json", (), 1024, 1000, (512,)),
}
