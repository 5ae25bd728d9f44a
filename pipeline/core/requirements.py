"""What a runtime must have in order to load a model."""

from pydantic import BaseModel


class Requirements(BaseModel, frozen=True):
    opset: int
    ir_version: int
    nonstandard_operators: list[str]
    """As ``domain.Operator``."""
    oldest_onnxruntime: str
    """For the CPU provider. None before 1.18 is considered."""

    def __str__(self) -> str:
        others = ", ".join(self.nonstandard_operators)
        return (
            f"ONNX Runtime {self.oldest_onnxruntime} or later; opset {self.opset}, "
            f"IR version {self.ir_version}; "
            + (f"non-standard operators: {others}" if others else "standard operators only")
        )
