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


CASES = {
    "vit-base": Case(
        "recipes/vit-base.json",
        ("ort-dynamic-tuned", "ort-dynamic", "ort-static-products", "nncf-transformer", "olive"),
    ),
}
