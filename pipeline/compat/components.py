"""The data components that come with Olive, where no recipe field does the same."""

from collections.abc import Sequence
from typing import Any

from pipeline.compat.hooks import marked
from pipeline.hooks.hook import Function
from pipeline_runtime.modalities.columns import as_text, require_column


def huggingface_dataset(
    data_name: str,
    split: str,
    subset: str | None = None,
    col_filters: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    import datasets

    rows = datasets.load_dataset(data_name, subset, split=split, **options)
    for column, wanted in (col_filters or {}).items():
        rows = rows.filter(lambda cell, wanted=wanted: cell == wanted, input_columns=column)
    return rows


def huggingface_pre_process(
    rows: Any,
    processor: Any,
    input_cols: Sequence[str],
    label_col: str | None = "label",
    padding: bool | str = True,
    truncation: bool | str = True,
    max_length: int | None = None,
    add_special_tokens: bool = True,
    is_split_into_words: bool = False,
) -> list[Any]:
    samples = []
    for row in rows:
        texts = [row[require_column(row, name, "pre_process.input_cols")] for name in input_cols]
        inputs = processor(
            *(texts if is_split_into_words else map(as_text, texts)),
            padding=padding,
            truncation=truncation,
            max_length=max_length,
            add_special_tokens=add_special_tokens,
            is_split_into_words=is_split_into_words,
            return_attention_mask=True,
            return_token_type_ids=True,
            return_tensors="np",
        )
        arrays = {name: array[0] for name, array in inputs.items()}
        samples.append((arrays, row.get(label_col, -1)))
    return samples


COMPONENTS: dict[str, dict[str, Function]] = {
    "dataset": {"huggingface_dataset": huggingface_dataset},
    # As Olive's hooks do, they fall back on the source's own numbers for labels that do not match.
    "pre_process": {
        "huggingface_pre_process": marked(huggingface_pre_process, ["processor"]),
        "skip_pre_process": marked(lambda rows: rows),
    },
    "dataloader": {"no_auto_batch_dataloader": marked(lambda rows: rows)},
}
