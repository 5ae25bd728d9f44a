"""Reading what users hold: texts, pictures, recordings and plain tensors."""

from importlib import import_module

from pipeline_runtime.modalities.base import ModalityName, Reader


def reader_of(modality: ModalityName) -> Reader:
    """Return the modality's reader, importing only the libraries that it needs."""
    if modality == "tensors":
        return Reader()
    return getattr(import_module(f"{__name__}.{modality}"), f"{modality.title()}Reader")()
