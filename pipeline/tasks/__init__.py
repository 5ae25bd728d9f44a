"""What a model is for. The task supplies the pre-process hook that a recipe leaves out."""

from pipeline.data.options import DataOptions
from pipeline.registry import Hook
from pipeline.signature import Signature
from pipeline.tasks import image_classification, tensors


def infer_task(model: Signature) -> str:
    takes_an_image = len(model.inputs) == 1 and len(model.inputs[0].shape) == 4
    return "image-classification" if takes_an_image else "tensors"


def default_pre_process(task: str, model: Signature, options: DataOptions) -> Hook:
    if task == "image-classification":
        arguments = {"input_name": model.inputs[0].name, "column": options.image_column}
        return Hook("data.source", image_classification.pre_process, arguments, task)
    return Hook("data.source", tensors.pre_process, fingerprint=task)
