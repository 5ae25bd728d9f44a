"""Finding the encoder, settling its schedule, and merging."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.graph.files import load_model, save_model, tidy
from pipeline.passes.optimize.rewrite import Decline
from pipeline.passes.reduce_tokens import ReduceTokensResult
from pipeline.passes.reduce_tokens.encoder import Encoder, find_encoder
from pipeline.passes.reduce_tokens.merging import merge_tokens, token_counts
from pipeline.passes.reduce_tokens.schedule import default_schedule
from pipeline_runtime.errors import PipelineError


def reduce_tokens(source: Path, keep: Sequence[int] | float, target: Path) -> ReduceTokensResult:
    """Merge tokens. ``keep`` is the tokens left after each attention, or the share of work left."""
    model = load_model(source)
    try:
        encoder = find_encoder(model)
    except Decline as reason:
        save_model(model, target)
        return ReduceTokensResult(declined=str(reason))
    blocks = len(encoder.blocks)
    if isinstance(keep, int | float):
        keep = default_schedule(blocks, encoder.tokens, keep, encoder.leading)
    _check(keep, encoder)
    merge_tokens(encoder, keep)
    tidy(model)
    save_model(model, target)
    return ReduceTokensResult(
        blocks=blocks, tokens=encoder.tokens, keep=token_counts(encoder, keep)
    )


def _check(keep: Sequence[int], encoder: Encoder) -> None:
    if len(keep) != len(encoder.blocks):
        raise PipelineError(
            f"reduce_tokens: keep has {len(keep)} counts, but the model has "
            f"{len(encoder.blocks)} blocks of {encoder.tokens} tokens; give one count for each"
        )
    if min(token_counts(encoder, keep)) <= encoder.leading:
        raise PipelineError(
            f"reduce_tokens: every count in keep must be at least {encoder.leading + 1}, for the "
            f"tokens in front of the patches and one patch, not {min(keep)}"
        )
