"""A recipe for a model that generates."""

from pipeline.core.generation import GenerationOptions
from pipeline.models.generation import generation_of
from pipeline.models.spec import ModelSpec
from pipeline.recipe.hooks import Hooks
from pipeline.recipe.schema import Recipe
from pipeline.tasks import TASKS
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature


def with_generation(
    signature: Signature, model: ModelSpec, recipe: Recipe, hooks: Hooks
) -> Signature:
    task = signature.task
    if not TASKS[task].generates:
        if recipe.generation != GenerationOptions():
            raise PipelineError(f"generation: the task {task!r} does not generate")
        return signature
    if not model.loads_anew:
        raise PipelineError(
            f"model: the task {task!r} takes a hub id, or a folder that save_pretrained wrote"
        )
    unsupported = {
        "tune": recipe.tune,
        "data.post_process": hooks.post_process,
        "latency.batch_sizes": set(recipe.latency.batch_sizes or ()) - {1},
        **{f"passes.{item.name}": not item.suits_generation for item in hooks.passes},
    }
    for field in (field for field, is_used in unsupported.items() if is_used):
        raise PipelineError(f"{field}: a model that generates cannot have this. Leave it out.")
    rules = generation_of(model, recipe.generation, recipe.data.max_length)
    return signature.model_copy(update={"generation": rules})
