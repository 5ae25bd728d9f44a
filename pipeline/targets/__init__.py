"""One module a target: where a model is to run."""

from typing import TYPE_CHECKING

from pipeline.hooks.catalog import CATALOGS, Catalog
from pipeline.targets.base import Target

TARGETS: Catalog[Target] = CATALOGS["target"]

if TYPE_CHECKING:
    TargetName = str
else:
    TargetName = TARGETS.name_type()
