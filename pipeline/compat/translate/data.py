"""``data_configs``: the one that evaluates, and the one that calibrates."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.compat.translate.draft import local_or_name
from pipeline.compat.translate.model import InputModel
from pipeline.compat.translate.section import (
    Names,
    Padding,
    Section,
    Shapes,
    Truncation,
    Whole,
    is_of_kind,
)
from pipeline.core.options import Count
from pipeline_runtime.errors import suggestion

# Each container's default dataset and pre-process.
_CONTAINERS = {
    "DataContainer": (None, None),
    "HuggingfaceContainer": ("huggingface_dataset", "huggingface_pre_process"),
    "DummyDataContainer": ("dummy_dataset", None),
}
_TOKENIZERS = ("huggingface_pre_process", "tokenizer_pre_process", "ner_huggingface_preprocess")
_TOKENIZER_OPTIONS = {
    "padding": Padding,
    "truncation": Truncation,
    "max_length": Count,
    "add_special_tokens": bool,
    "is_split_into_words": bool,
}
_HUB_OPTIONS = {"subset": str, "revision": str, "streaming": bool}
_COMPONENTS = ("load_dataset", "pre_process_data", "dataloader", "post_process_data")
# Classifiers take the highest score by themselves.
_PLAIN_POST_PROCESS = (
    "post_process",
    "skip_post_process",
    "text_classification_post_process",
    "ner_post_process",
)
_SIZES = ("size", "max_samples")
_LABELLED_BY_TOKEN = ("token-classification", "question-answering", "fill-mask")
_OWN_LABEL_FORMS = ("question-answering", "fill-mask", "embeddings")


@dataclass(frozen=True)
class Measured:
    """The data configs that the metrics name."""

    quality: str | None = None
    time: str | None = None


@dataclass
class _Config:
    source: dict[str, Any]
    """The fields of ``data`` that calibration may have its own of."""
    selection: dict[str, Any]
    batch_size: int | None
    post_process: str | None
    has_labels: bool


class DataConfigs:
    """Translates the data configs that the run uses, and no others."""

    def __init__(self, top: Section, model: InputModel) -> None:
        self._draft, self._model = top.draft, model
        self._sections: dict[str, Section] = {}
        for section in top.items("data_configs"):
            name = section.require("name", str)
            if not self._sections.setdefault(name, section).says_the_same_as(section):
                raise section.refusal("name", f"an earlier data config is named {name!r} too")
        top.refuse_misspelt()

    def name_in(self, section: Section) -> str | None:
        """Return the name of the data config that a pass or a metric names, or holds itself."""
        value = section.take("data_config", str | dict)
        if isinstance(value, dict):
            inline = Section(value, section.path("data_config"), self._draft)
            inline.take("name")
            self._sections[inline.where] = inline
            return inline.where
        if value is not None and value not in self._sections:
            advice = suggestion(value, self._sections)
            raise section.refusal("data_config", f"data_configs has no {value!r}. {advice}")
        return value

    def translate(self, calibration: str | None, measured: Measured, samples: int | None) -> None:
        names = dict.fromkeys(filter(None, (measured.quality, measured.time, calibration)))
        configs = {name: self._config(self._sections[name]) for name in names}
        real = (name for name, config in configs.items() if "made_up" not in config.source)
        chosen = measured.quality or next(real, None) or next(iter(configs), None)
        if chosen is None:
            self._draft.recipe["data"] = {"made_up": {}}
            return
        evaluation = configs[chosen]
        source = _with_size(evaluation.source, samples)
        data = self._draft.recipe["data"] = dict(source)
        if calibration:
            own = configs[calibration]
            data["calibration"] = own.selection | (
                {} if own.source == source else {"data": own.source}
            )
        data["evaluation"] = dict(evaluation.selection)
        if (evaluation.batch_size or 1) > 1:
            data["batch_size"] = evaluation.batch_size
        if evaluation.post_process:
            data["post_process"] = evaluation.post_process
        is_hooked = "pre_process" in source or not evaluation.has_labels
        is_labelled = measured.quality or evaluation.has_labels
        if not is_labelled or (is_hooked and self._model.task in _OWN_LABEL_FORMS):
            data["labels"] = "none"
        if measured.time and (size := configs[measured.time].batch_size or 1) > 1:
            self._draft.section("latency")["batch_sizes"] = [size]
        if measured.time and configs[measured.time].source != evaluation.source:
            self._draft.notes.append(
                f"Latency is measured on the samples of {chosen!r}, not of {measured.time!r}."
            )

    def _config(self, section: Section) -> _Config:
        dataset, pre_process = section.choice("type", _CONTAINERS) or (None, None)
        if script := section.script():
            self._draft.call(script.function, *script.arguments, **script.options)
        load, pre, loader, post = (section.inner(f"{c}_config", "params") for c in _COMPONENTS)
        section.finish()
        config = _Config({}, {}, None, None, has_labels=dataset == "huggingface_dataset")
        self._dataset(load, dataset, config)
        self._pre_process(pre, pre_process, config)
        self._dataloader(loader, config)
        if not (name := post.take("type", str)):
            post.refuse_misspelt()
            name = _PLAIN_POST_PROCESS[0]
        config.post_process = None if name.lower() in _PLAIN_POST_PROCESS else name
        # Olive's evaluator does not pass these on either.
        self._draft.idle += [post.path(key) for key in post.rest()]
        return config

    def _dataset(self, section: Section, default: str | None, config: _Config) -> None:
        name = section.take("type", str, default) or section.require("type")
        if name.lower() == "huggingface_dataset":
            self._hub_dataset(section, config)
        elif name.lower() == "dummy_dataset":
            self._dummy_dataset(section, config)
        else:
            config.source["dataset"] = {"name": name, **_hook_options(section)}

    def _dummy_dataset(self, section: Section, config: _Config) -> None:
        names = section.take("input_names", Names, [])
        shapes = section.take("input_shapes", Shapes, [])
        if len(names) < len(shapes):
            section.note("input_shapes", "those without one of input_names are not used.")
        config.source["made_up"] = {n: s[1:] for n, s in zip(names, shapes, strict=False)}
        config.batch_size = shapes[0][0] if shapes else None
        if size := section.take("max_samples", Whole):
            config.selection["size"] = size
        section.idle("input_types")
        section.finish()

    def _hub_dataset(self, section: Section, config: _Config) -> None:
        source = section.location("data_name", local_or_name) or section.require("data_name")
        split = section.take("split", str, "validation")
        section.idle("trust_remote_code")
        options = {k: v for k, kind in _HUB_OPTIONS.items() if (v := section.take(k, kind))}
        # The library would report a slip only after its download, if at all.
        section.refuse_misspelt("data_dir", "data_files", "col_filters")
        options |= {k: v for k, v in _hook_options(section).items() if v is not None}
        is_ours = isinstance(source, str) or any(Path(source).rglob("*.parquet"))
        is_plain = options.keys() <= _HUB_OPTIONS.keys() and re.fullmatch(r"[\w.-]+", split)
        if is_ours and is_plain:
            config.source |= {"source": source, **options}
            config.selection["split"] = split
        else:
            self._draft.use_built_in_hooks()
            hook = {"name": "huggingface_dataset", "data_name": str(source), "split": split}
            config.source["dataset"] = hook | options

    def _pre_process(self, section: Section, default: str | None, config: _Config) -> None:
        name = section.take("type", str, default)
        if name and name.lower() in _TOKENIZERS:
            self._tokenize(section, name.lower(), config)
        elif name and name.lower() not in ("pre_process", "skip_pre_process"):
            if section.take("cache_key"):
                self._draft.notes.append(
                    "cache_key is not passed to the script, whose cache could mix calibration and "
                    "evaluation samples. The pipeline's own cache holds them."
                )
            options = _hook_options(section)
            if size := next((options[k] for k in _SIZES if is_of_kind(options.get(k), Count)), 0):
                config.selection["size"] = size
            about = self._model.about if default else {}
            config.source["pre_process"] = {"name": name, **about, **options}
        elif default:
            self._draft.use_built_in_hooks()
            config.source["pre_process"] = {"name": "skip_pre_process"}
        section.finish()

    def _tokenize(self, section: Section, name: str, config: _Config) -> None:
        if size := section.take("max_samples", Whole):
            config.selection["size"] = size
        owner = section.location("model_name", local_or_name)
        if owner and str(owner) != str(self._draft.recipe["model"]):
            raise section.refusal("model_name", "only the input model's own tokenizer can be used")
        section.idle("task", "align_labels", "trust_remote_code")
        columns, label = section.take("input_cols", Names), section.take("label_col", str)
        if label:
            config.source["label_column"] = label
        if not columns:
            if any(section.take(key) is not None for key in _TOKENIZER_OPTIONS):
                section.require("input_cols")
            return
        if self._model.task in _LABELLED_BY_TOKEN:
            # The task's own preparation also lines the labels up with the tokens.
            config.source["text_columns"] = columns
            if length := section.take("max_length", Count):
                config.source["max_length"] = length
            section.idle("padding", "is_split_into_words")
            section.only("truncation", True)
            return
        given = {key: section.take(key, kind) for key, kind in _TOKENIZER_OPTIONS.items()}
        options = {key: value for key, value in given.items() if value is not None}
        self._draft.use_built_in_hooks()
        config.has_labels = config.has_labels and name != "tokenizer_pre_process"
        hook = {"name": "huggingface_pre_process", "input_cols": columns}
        config.source["pre_process"] = hook | ({"label_col": label} if label else {}) | options

    def _dataloader(self, section: Section, config: _Config) -> None:
        name = section.take("type", str, "default_dataloader")
        size = section.take("batch_size", Whole)
        config.batch_size = size or config.batch_size
        if name.lower() == "default_dataloader" or "made_up" in config.source:
            section.idle("shuffle", "drop_last", "num_workers", "pin_memory")
        elif name.lower() == "no_auto_batch_dataloader":
            self._draft.use_built_in_hooks()
            config.source["dataloader"] = {"name": name.lower()}
        else:
            options = _hook_options(section) | ({"batch_size": size} if size else {})
            config.source["dataloader"] = {"name": name, **options}
        section.finish()


def _hook_options(section: Section) -> dict[str, Any]:
    if "name" in (options := dict.fromkeys(section.nulls) | section.rest()):
        raise section.refusal("name", "a hook's option cannot be called 'name'")
    return options


def _with_size(source: dict[str, Any], samples: int | None) -> dict[str, Any]:
    """Pass ``--samples`` on to a hook that cuts its data short."""
    hook = source.get("pre_process", {})
    sizes = {key: samples for key in _SIZES if samples and type(hook.get(key)) is int}
    return {**source, "pre_process": hook | sizes} if sizes else source
