"""Reading what users hold: texts, pictures, recordings and plain tensors."""

from importlib import import_module

from pipeline_runtime.modalities.base import ModalityName, Reader


def reader_of(modality: ModalityName) -> Reader:
    """Import only the libraries that this modality needs."""
    if modality == "tensors":
        return Reader()
    return getattr(import_module(f"{__name__}.{modality}"), f"{modality.title()}Reader")()
