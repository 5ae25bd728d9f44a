"""From an Olive recipe to a native one. Nothing here runs a script or loads a model."""

from pipeline.compat.translate.data import DataConfigs
from pipeline.compat.translate.draft import RecipeDraft
from pipeline.compat.translate.metrics import translate_metrics
from pipeline.compat.translate.model import translate_model
from pipeline.compat.translate.passes import translate_passes
from pipeline.compat.translate.section import Section
from pipeline.compat.translate.target import translate_target
from pipeline.recipe.load import Document
from pipeline_runtime.errors import PipelineError

_IDLE = (
    "workflow_id",
    "clean_cache",
    "clean_evaluation_cache",
    "evaluate_input_model",
    "log_severity_level",
    "log_to_file",
    "no_artifacts",
    "ort_log_severity_level",
    "ort_py_log_severity_level",
    "plot_pareto_frontier",
)


def translate(document: Document, provider: str | None, samples: int | None = None) -> RecipeDraft:
    draft = RecipeDraft(provider)
    try:
        top = Section(document.content, "", draft, nested="engine")
        translate_target(top)
        model = translate_model(Section(top.require("input_model"), "input_model", draft, "config"))
        configs = DataConfigs(top, model)
        calibration = translate_passes(top, model, configs)
        configs.translate(calibration, translate_metrics(top, configs), samples)
        for olive_key, key in (("output_dir", "output"), ("cache_dir", "cache")):
            if folder := top.location(olive_key):
                draft.recipe[key] = folder
        if top.take("search_strategy"):
            draft.notes.append(
                "search_strategy: no search runs. Options that the recipe leaves out take their "
                "defaults; --set tune=true searches for the fastest model within the goals."
            )
        top.take("$schema")
        top.only("enable_shared_cache", False)
        top.idle(*_IDLE)
        top.finish()
    except PipelineError as error:
        raise PipelineError(f"{document.where}: {error}") from None
    return draft
