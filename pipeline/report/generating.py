"""Running a model that generates: the lines for each library, and onnxruntime-genai's config."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pipeline.core.artifact import MODEL_FILE
from pipeline.models.sentence.drop_in import Files, as_text, content_of
from pipeline.models.spec import ModelSpec
from pipeline.models.tokenizer_files import CONFIG_FILE, in_source_language
from pipeline.report.interface import Interface, interface_of, quoted, session_setup
from pipeline.report.libraries import Libraries
from pipeline.sessions import Settings
from pipeline.tasks import TASKS
from pipeline_runtime.batching import Arrays
from pipeline_runtime.errors import listing
from pipeline_runtime.generation.rules import (
    MERGED_DECODER,
    PAST,
    PAST_CONV,
    SHARES_CACHE,
    Generation,
    UsualRules,
)

GENAI_FILE = "genai_config.json"

_SETTINGS_FILE = "generation_config.json"
_FILES = {"audio": "speech.wav", "image": "image.png"}
_IN_BOTH = {"min_length", "repetition_penalty", "no_repeat_ngram_size"}
_IN_OPTIMUM = {*_IN_BOTH, "max_new_tokens", "max_length", "min_new_tokens"}
_NOT_IN_GENAI = {*UsualRules.model_fields} - {
    *_IN_BOTH,
    "eos_token_id",
    "max_new_tokens",
    "max_length",
}


class Generating(Libraries):
    @property
    def settings(self) -> Settings:
        return self.execution.settings

    @property
    def rules(self) -> Generation:
        assert self.signature.generation
        return self.signature.generation

    @property
    def notes(self) -> list[str]:
        """Notes on what a library cannot do with this folder, and which one can."""
        rules = self.rules
        if rules.start:
            return ["onnxruntime-genai cannot load these two graphs. Optimum and pipeline can."]
        if self._has_convolutions:
            return ["The cache holds the state of convolutions, which Optimum cannot carry."]
        notes = []
        if not self._suits_genai:
            notes += [
                f"This folder has no {GENAI_FILE}, as onnxruntime-genai cannot use its provider."
            ]
        elif self._decoder.shapes["logits"][1] == 1:
            notes += [
                "The logits are those of the last position alone. So give onnxruntime-genai one "
                "prompt at a time, and pad Optimum's batches on the left."
            ]
        ignored = rules.model_dump(include=_NOT_IN_GENAI, exclude_defaults=True)
        if ignored and self._suits_genai:
            notes.append(f"onnxruntime-genai does not apply the model's {listing(ignored)}.")
        if length := rules.short_positions:
            notes.append(
                f"When a text grows beyond {length} tokens, its cache must be computed again. Only "
                "pipeline does that, so in another library start again with the whole text."
            )
        return notes

    def files(self, others: Mapping[str, str | Path], model: ModelSpec) -> Files:
        files = in_source_language(others, model.tokenizer) if self.rules.source_language else {}
        if self.recipe.generation.language:
            # A library that is not told the language then writes the one that was judged.
            name = _SETTINGS_FILE if _SETTINGS_FILE in others else "config.json"
            files[name] = as_text(content_of(others[name]) | self._language(others))
        return files | self._genai_files()

    def _genai_files(self) -> Files:
        if not self._suits_genai:
            return {}
        rules, shapes, (heads, width) = self.rules, self._decoder.shapes, self._cache_shape
        decoder: dict[str, Any] = {
            "filename": MODEL_FILE,
            "num_hidden_layers": sum(name.startswith(PAST) for name in shapes) // 2,
            "num_key_value_heads": heads,
            "head_size": width,
        }
        if provider := self.settings.target.in_genai:
            options = {"enable_cuda_graph": str(int(bool(self.settings.cuda_graphs)))}
            providers = {"provider_options": [{provider: options}]}
            decoder["session_options"] = {**self.settings.config, **providers}
        whole = {
            "type": "decoder",
            "decoder": decoder,
            "vocab_size": shapes["logits"][-1],
            "context_length": rules.positions,
            "eos_token_id": rules.eos_token_id,
            "pad_token_id": next(iter(rules.eos_token_id), 0),
        }
        search = {
            "do_sample": False,
            "max_length": rules.max_length or rules.positions,
            SHARES_CACHE: SHARES_CACHE in self._decoder.metadata,
            **rules.model_dump(include=_IN_BOTH, exclude_defaults=True),
        }
        return {GENAI_FILE: json.dumps({"model": whole, "search": search}, indent=2) + "\n"}

    def usage(self, files: Mapping[str, str | Path], batch: Arrays) -> dict[str, str]:
        sample = quoted(_FILES.get(self.signature.inputs[0].role, "Your text."))
        own = ["import pipeline", "", f'(text,) = pipeline.load(".").predict([{sample}])']
        snippets = {"pipeline": own}
        if not self.settings.target.uses_onnxruntime or self._has_convolutions:
            return {"pipeline": "\n".join(own)}
        modality = TASKS[self.signature.task].modality
        if self._hears or self._sees or modality.processor_call(self.signature, files):
            snippets["optimum"] = [*self._optimum(files)]
            if self._suits_genai:
                snippets["onnxruntime-genai"] = [*self._genai(files)]
        return {library: "\n".join(lines) for library, lines in snippets.items()}

    @property
    def _suits_genai(self) -> bool:
        is_plain = not (self.rules.start or self._has_convolutions)
        target = self.settings.target
        return is_plain and (target.runs_anywhere or bool(target.in_genai))

    @property
    def _has_convolutions(self) -> bool:
        return any(name.startswith(PAST_CONV) for name in self._decoder.shapes)

    @property
    def _hears(self) -> bool:
        return self.signature.inputs[0].role == "audio"

    @property
    def _sees(self) -> bool:
        return self.signature.inputs[0].role == "image"

    def _text(self, files: Mapping[str, str | Path], tokenizer: str) -> tuple[list[str], str]:
        """Return the lines that make ``predict``'s prompt, and the tokenizer's arguments."""
        text = quoted(self.recipe.data.prompts.get("input", "") + "Your text.")
        has_template = "chat_template.jinja" in files
        has_template |= bool(content_of(files.get(CONFIG_FILE)).get("chat_template"))
        if self.rules.start or not has_template:
            return [], text
        lines = [
            f'chat = [{{"role": "user", "content": {text}}}]',
            f"text = {tokenizer}.apply_chat_template(",
            "    chat, add_generation_prompt=True, tokenize=False",
            ")",
        ]
        return lines, "text, add_special_tokens=False"

    @cached_property
    def _decoder(self) -> Interface:
        graph = MERGED_DECODER if self.rules.start else self.final.graph
        return interface_of(replace(self.final, graph=graph), self.cache)

    @property
    def _cache_shape(self) -> tuple[int, int]:
        shape = next(x for name, x in self._decoder.shapes.items() if name.startswith(PAST))
        return shape[1], shape[3]

    def _genai(self, files: Mapping[str, str | Path]) -> Iterator[str]:
        yield from ("import onnxruntime_genai as og", "from transformers import AutoTokenizer", "")
        yield 'model, tokenizer = og.Model("."), AutoTokenizer.from_pretrained(".")'
        lines, text = self._text(files, "tokenizer")
        yield from (
            *lines,
            f"prompt = tokenizer.encode({text})",
            "search = og.GeneratorParams(model)",
        )
        if count := self.rules.max_new_tokens:
            limit = f"min(len(prompt) + {count}, {self.rules.positions})"
            yield f"search.set_search_options(max_length={limit})"
        yield from ("generator = og.Generator(model, search)", "generator.append_tokens(prompt)")
        yield from ("while not generator.is_done():", "    generator.generate_next_token()")
        yield "tokens = generator.get_sequence(0)[len(prompt) :]"
        yield "text = tokenizer.decode(tokens, skip_special_tokens=True)"

    def _optimum(self, files: Mapping[str, str | Path]) -> Iterator[str]:
        rules, settings = self.rules, self.settings
        name, _ = TASKS[self.signature.task].optimum or ("", "")
        processor = "AutoProcessor" if self._hears else "AutoTokenizer"
        yield "import onnxruntime as ort"
        yield from ["import soundfile"] * self._hears
        yield f"from optimum.onnxruntime import {name}"
        yield from ["from PIL import Image"] * self._sees
        yield from (
            f"from transformers import {'AutoImageProcessor, ' * self._sees}{processor}",
            "",
        )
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
        yield from self._inputs(files)
        options = "".join(f", {key}={json.dumps(x)}" for key, x in self._options(files).items())
        options += ", tokenizer=processor" * bool(rules.stop_strings and not self._hears)
        beams = rules.num_beams
        cut = "" if rules.start else "[inputs.input_ids.shape[1] :]"
        yield f"tokens = model.generate(**inputs, do_sample=False, num_beams={beams}{options})[0]"
        yield f"text = processor.decode(tokens{cut}, skip_special_tokens=True)"

    def _inputs(self, files: Mapping[str, str | Path]) -> Iterator[str]:
        if self._hears:
            yield 'wave, rate = soundfile.read("speech.wav")  # mono, 16 kHz'
            call = "processor(wave, sampling_rate=rate"
        elif self._sees:
            yield 'image = Image.open("image.png").convert("RGB")'
            call = 'AutoImageProcessor.from_pretrained(".")(image'
        else:
            lines, text = self._text(files, "processor")
            yield from lines
            call = f"processor({text}, return_token_type_ids=False"
        yield f'inputs = {call}, return_tensors="pt")'

    def _options(self, files: Mapping[str, str | Path]) -> dict[str, Any]:
        """Return the options of transformers' ``generate`` that the run was judged under."""
        options = self.rules.model_dump(include=_IN_OPTIMUM, exclude_defaults=True)
        if self._hears and "max_length" in options:
            # Whisper's generate adds the prompt's length to this.
            options["max_length"] -= len(self.rules.start)
        return options | self._language(files)

    def _language(self, files: Mapping[str, str | Path]) -> dict[str, Any]:
        """Return the settings of transformers that choose the run's language and task."""
        rules, saved = self.rules, content_of(files.get(_SETTINGS_FILE))
        if self._hears:
            task, spoken = (
                next(
                    (name for name, token in saved.get(key, {}).items() if token in rules.start), ""
                )
                for key in ("task_to_id", "lang_to_id")
            )
            both = {"task": task, "language": task and spoken.strip("<|>")}
            return {key: value for key, value in both.items() if value}
        if not self.recipe.generation.language:
            return {}
        if rules.forced_bos_token_id is None:
            return {"decoder_start_token_id": rules.start[0]}
        return {"forced_bos_token_id": rules.forced_bos_token_id}
