"""The model zoo. Each family's module registers its entries without importing torch."""

from pipeline.zoo import vit
from pipeline.zoo.registry import ModelAttribute, model_zoo

__all__ = ["ModelAttribute", "model_zoo"]

vit.register(model_zoo)
