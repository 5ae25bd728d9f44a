"""The tasks, one in each module."""

from typing import TYPE_CHECKING

from pipeline.hooks.catalog import CATALOGS, Catalog
from pipeline.tasks.base import Task

TASKS: Catalog[Task] = CATALOGS["task"]

if TYPE_CHECKING:
    TaskName = str
else:
    TaskName = TASKS.name_type()
