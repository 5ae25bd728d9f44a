"""The model zoo. Each family's module registers its entries without importing torch."""

from pipeline.models.zoo import bert, recommendation, vit
from pipeline.models.zoo.registry import ModelAttribute, model_zoo

__all__ = ["ModelAttribute", "model_zoo"]

for _family in (vit, bert, recommendation):
    _family.register(model_zoo)
