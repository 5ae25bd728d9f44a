"""Running a model that generates: the lines for each library, and onnxruntime-genai's config."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.artifact import MODEL_FILE, Artifact
from pipeline.core.cache import Cache
from pipeline.core.generation import MERGED_DECODER, PAST, SHARES_CACHE, Generation
from pipeline.core.signature import Signature
from pipeline.recipe.schema import Recipe
from pipeline.report.interface import Interface, interface_of, quoted, session_setup
from pipeline.runtime.settings import Settings
from pipeline.tasks import TASKS

GENAI_FILE = "genai_config.json"

_IN_BOTH = {"min_length", "repetition_penalty", "no_repeat_ngram_size"}
_IN_OPTIMUM = {*_IN_BOTH, "max_new_tokens", "max_length", "min_new_tokens"}
# For a model whose positions have no limit.
_CONTEXT = 2048


@dataclass(frozen=True)
class Generating:
    final: Artifact
    settings: Settings
    signature: Signature
    rules: Generation
    recipe: Recipe
    cache: Cache

    @property
    def notes(self) -> list[str]:
        """What a library cannot do with this folder, and what can."""
        if self.rules.start:
            return ["onnxruntime-genai cannot load these two graphs. Optimum and pipeline can."]
        if not self.settings.target.runs_anywhere:
            return [f"Only the CPU's folder has the {GENAI_FILE} that onnxruntime-genai needs."]
        return [
            "The logits are those of the last position alone. So give onnxruntime-genai one prompt "
            "at a time, and pad Optimum's batches on the left."
        ]

    def files(self) -> dict[str, str]:
        if not self._suits_genai:
            return {}
        rules, shapes, (heads, width) = self.rules, self._decoder.shapes, self._cache_shape
        decoder = {
            "filename": MODEL_FILE,
            "num_hidden_layers": sum(name.startswith(PAST) for name in shapes) // 2,
            "num_key_value_heads": heads,
            "head_size": width,
        }
        model = {
            "type": "decoder",
            "decoder": decoder,
            "vocab_size": shapes["logits"][-1],
            "context_length": rules.positions or _CONTEXT,
            "eos_token_id": rules.eos_token_id,
            "pad_token_id": next(iter(rules.eos_token_id), 0),
        }
        search = {
            "do_sample": False,
            "max_length": rules.max_length or model["context_length"],
            SHARES_CACHE: SHARES_CACHE in self._decoder.metadata,
            **rules.model_dump(include=_IN_BOTH, exclude_defaults=True),
        }
        return {GENAI_FILE: json.dumps({"model": model, "search": search}, indent=2) + "\n"}

    def usage(self, files: Mapping[str, str | Path]) -> dict[str, str]:
        sample = quoted("speech.wav" if self._hears else "Your text.")
        own = ["import pipeline", "", f'(text,) = pipeline.load(".").predict([{sample}])']
        snippets = {"pipeline": own}
        if self.settings.target.runtime != "onnxruntime":
            return {"pipeline": "\n".join(own)}
        if self._hears or TASKS[self.signature.task].modality.processor_call(self.signature, files):
            snippets["optimum"] = [*self._optimum()]
            if self._suits_genai:
                snippets["onnxruntime-genai"] = [*self._genai()]
        return {library: "\n".join(lines) for library, lines in snippets.items()}

    @property
    def _suits_genai(self) -> bool:
        return not self.rules.start and self.settings.target.runs_anywhere

    @property
    def _hears(self) -> bool:
        return self.signature.inputs[0].role == "audio"

    @property
    def _text(self) -> str:
        return quoted(self.recipe.data.prompts.get("input", "") + "Your text.")

    @cached_property
    def _decoder(self) -> Interface:
        graph = MERGED_DECODER if self.rules.start else self.final.graph
        return interface_of(replace(self.final, graph=graph), self.cache)

    @property
    def _cache_shape(self) -> tuple[int, int]:
        shape = next(x for name, x in self._decoder.shapes.items() if name.startswith(PAST))
        return shape[1], shape[3]

    def _genai(self) -> Iterator[str]:
        yield from ("import onnxruntime_genai as og", "from transformers import AutoTokenizer", "")
        yield 'model, tokenizer = og.Model("."), AutoTokenizer.from_pretrained(".")'
        yield from (
            f"prompt = tokenizer.encode({self._text})",
            "search = og.GeneratorParams(model)",
        )
        if count := self.rules.max_new_tokens:
            limit = f"min(len(prompt) + {count}, {self.rules.positions or _CONTEXT})"
            yield f"search.set_search_options(max_length={limit})"
        yield from ("generator = og.Generator(model, search)", "generator.append_tokens(prompt)")
        yield from ("while not generator.is_done():", "    generator.generate_next_token()")
        yield "tokens = generator.get_sequence(0)[len(prompt) :]"
        yield "text = tokenizer.decode(tokens, skip_special_tokens=True)"

    def _optimum(self) -> Iterator[str]:
        rules, settings = self.rules, self.settings
        name, _ = TASKS[self.signature.task].optimum or ("", "")
        processor = "AutoProcessor" if self._hears else "AutoTokenizer"
        yield "import onnxruntime as ort"
        yield from ["import soundfile"] * self._hears
        yield f"from optimum.onnxruntime import {name}"
        yield from (f"from transformers import {processor}", "")
        yield from session_setup(settings, self.recipe.threads is not None)
        flags = f"provider_options={settings.provider_options}, " * bool(settings.provider_options)
        provider = settings.target.execution_provider
        yield f"model = {name}.from_pretrained("
        yield f'    ".", provider="{provider}", {flags}session_options=options,'
        yield "    use_io_binding=False,"
        yield from (")", "# Optimum guesses the cache's shape, for some architectures wrongly.")
        owner, kind = ("model.decoder", "attention") if rules.start else ("model", "key_value")
        yield f"{owner}.num_{kind}_heads, {owner}.embed_size_per_head = {self._cache_shape}"
        yield f'processor = {processor}.from_pretrained(".")'
        yield from ['wave, rate = soundfile.read("speech.wav")  # mono, 16 kHz'] * self._hears
        sample = "wave, sampling_rate=rate" if self._hears else self._text
        sample += ", return_token_type_ids=False" * (not self._hears)
        yield f'inputs = processor({sample}, return_tensors="pt")'
        options = "".join(f", {key}={json.dumps(x)}" for key, x in self._options().items())
        cut = "" if rules.start else "[inputs.input_ids.shape[1] :]"
        yield f"tokens = model.generate(**inputs, do_sample=False, num_beams=1{options})[0]"
        yield f"text = processor.decode(tokens{cut}, skip_special_tokens=True)"

    def _options(self) -> dict[str, Any]:
        """Those of transformers' ``generate`` that the run was judged under."""
        rules, language = self.rules, self.recipe.generation.language
        options = rules.model_dump(include=_IN_OPTIMUM, exclude_defaults=True)
        if language and not self._hears:
            options["forced_bos_token_id"] = rules.start[1]
        elif {*rules.start} & {None, *rules.languages}:
            options["task"] = "transcribe"
            options |= {"language": language.strip("<|> ").lower()} if language else {}
        return options
