"""The steps that turn one model into the next: one module or folder a pass.

A folder's ``__init__`` has the pass's options and result. It imports the implementation only to
apply it, so that recipes are checked at once and a repeated run needs none of it.
"""

from typing import Any

from pipeline.hooks.catalog import CATALOGS, Catalog

PASSES: Catalog[Any] = CATALOGS["pass"]
"""Subclasses of ``Pass``, and users' functions."""
DEFAULT_PASSES = ("export", "optimize", "quantize")
