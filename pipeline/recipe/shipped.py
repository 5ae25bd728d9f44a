"""The recipes that come with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


def shipped_recipes() -> dict[str, Path]:
    # A wheel has them inside the package, and a checkout beside it.
    folder = (
        _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"
    )
    return {file.stem: file for file in sorted(folder.glob("*.json")) if "." not in file.stem}
