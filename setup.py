"""Ships the runtime, the recipes and their scripts too. All else is in pyproject.toml."""

from setuptools import find_packages, setup

SHIPPED = {"pipeline.recipes": "recipes", "pipeline.user_scripts": "user_scripts"}

setup(
    packages=[
        *find_packages(include=["pipeline", "pipeline.*"]),
        *find_packages("runtime"),
        *SHIPPED,
    ],
    package_dir={**SHIPPED, "pipeline_runtime": "runtime/pipeline_runtime"},
)
