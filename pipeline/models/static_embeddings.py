"""A sentence-transformers or Model2Vec model that takes the mean of a vector for each token."""

import json
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from pipeline.core.cache import Cache
from pipeline.core.fingerprint import content_digest, digest
from pipeline.models.checkpoints import Checkpoint
from pipeline.models.configs import loading, read_config, weight_files
from pipeline.models.sentence import MODEL_SETTINGS, SentenceFolder
from pipeline.models.sentence.drop_in import Files, as_text
from pipeline.models.spec import ModelSpec, TorchModel, input_specs
from pipeline.models.text import fitted
from pipeline_runtime.batching import MASK
from pipeline_runtime.errors import PipelineError
from pipeline_runtime.signature import Signature


class StaticEmbeddings(ModelSpec):
    folder: Path
    loads_anew = True

    def __init__(
        self,
        name: str,
        sentence: SentenceFolder,
        task: str | None,
        checkpoint: Checkpoint | None,
        trusts_code: bool,
    ) -> None:
        if checkpoint:
            raise PipelineError(f"weights: {name} takes its vectors from its own folder")
        self.name, self.task, self.trusts_code = name, task, trusts_code
        self.folder, self._sentence = sentence.encoder_folder, sentence

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.preprocessing_fingerprint, content_digest(weight_files(self.folder))])

    @property
    def preprocessing_fingerprint(self) -> str:
        return digest([super().preprocessing_fingerprint, content_digest(self._sentence.files)])

    @cached_property
    def _bare_tokenizer(self) -> str:
        """The tokenizer's file without special tokens or padding, which the model never sees."""
        stored = read_config(self.folder / "tokenizer.json")
        return json.dumps(stored | {"post_processor": None, "padding": None}, ensure_ascii=False)

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast

        with loading(f"the tokenizer in {self.folder}"):
            core = Tokenizer.from_str(self._bare_tokenizer)
        length = {"model_max_length": core.truncation["max_length"]} if core.truncation else {}
        return fitted(PreTrainedTokenizerFast(tokenizer_object=core, **length), {}, self._sentence)

    def output_files(self, cache: Cache) -> Files:
        """Return the files, without modules: the library runs no static model on ONNX Runtime."""
        # The mask hides the padding, so any token will do.
        vocabulary = json.loads(self._bare_tokenizer)["model"]["vocab"]
        pad = vocabulary[0][0] if isinstance(vocabulary, list) else next(iter(vocabulary))
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad}
        return {
            "tokenizer.json": self._bare_tokenizer,
            "tokenizer_config.json": as_text(config),
            MODEL_SETTINGS: as_text(self._sentence.settings),
        }

    def _read_signature(self) -> Signature:
        config = SimpleNamespace(vocab_size=len(self.tokenizer), pad_token_id=0)
        return Signature(inputs=input_specs(_example(), config), task=self.task or "embeddings")

    def load(self) -> TorchModel:
        from pipeline.models.sentence.modules import MeanOfRows, SentenceEncoder, build

        bag = build(self._sentence, self._sentence.first, self.trusts_code).embedding
        first = MeanOfRows(bag.weight)
        module = SentenceEncoder(first, self._sentence, lambda: self.tokenizer, self.trusts_code)
        return TorchModel(module.eval(), _example())


def _example() -> dict[str, Any]:
    import torch

    mask = (torch.arange(16) < torch.tensor([[16], [8]])).long()
    return {"input_ids": torch.arange(32).reshape(2, 16) % 3, MASK: mask}
