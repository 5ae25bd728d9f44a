"""llama.cpp as a peer, through its Python binding."""

import ctypes
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import numpy as np

FORMATS = "Q8_0", "Q5_K_M", "Q4_K_M", "Q4_0"


class Llama:
    """A model of llama.cpp, quantized from an unquantized GGUF file into one of ``FORMATS``."""

    def __init__(self, folder: Path, source: Path, form: str, threads: int, length: int) -> None:
        self.files = [file := folder / f"{form}.gguf"]
        if not file.exists():
            folder.mkdir(parents=True, exist_ok=True)
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{form}")
            if llama_cpp.llama_model_quantize(bytes(source), bytes(file), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not quantize {source} to {form}")
        settings = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": length}
        self._model = llama_cpp.Llama(str(file), verbose=False, **settings)
        self._scorer = llama_cpp.Llama(str(file), verbose=False, logits_all=True, **settings)

    def tokens(self, prompt: np.ndarray) -> Iterator[int]:
        model, new = self._model, prompt.tolist()
        model.reset()
        while True:
            model.eval(new)
            # The binding's own sampling would add time that llama.cpp's users do not pay.
            logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
            new = [int(np.ctypeslib.as_array(logits, (model.n_vocab(),)).argmax())]
            yield new[0]

    def logits(self, passages: np.ndarray) -> np.ndarray:
        found = []
        for passage in passages:
            self._scorer.reset()
            self._scorer.eval(passage.tolist())
            found.append(self._scorer.scores[: len(passage)].copy())
        return np.stack(found)
