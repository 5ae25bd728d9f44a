"""Ships the recipes and their scripts inside the package. All else is in pyproject.toml."""

from setuptools import find_packages, setup

SHIPPED = {"pipeline.recipes": "recipes", "pipeline.user_scripts": "user_scripts"}

setup(packages=[*find_packages(include=["pipeline", "pipeline.*"]), *SHIPPED], package_dir=SHIPPED)
