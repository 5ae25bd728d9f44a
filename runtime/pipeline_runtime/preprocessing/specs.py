"""A model's preprocessing as plain data, which a manifest stores."""

from typing import Annotated, Literal

from pipeline_runtime.records import Check, Record

Size = tuple[int, int]
"""A height and a width."""


class TokenizerSpec(Record, frozen=True):
    """What a tokenizer needs beside its file. Most names are those of transformers."""

    file: Annotated[str, Check(pattern=r"^\w+\.json$")]
    model_max_length: int
    position_limit: int | None
    truncation_side: Literal["left", "right"]
    padding_side: Literal["left", "right"]
    pad_token_id: int | None
    pad_token_type_id: int
    bos_token_id: int | None
    mask_token_id: int | None
    mask_token: str | None
    split_special_tokens: bool
    prompts: dict[str, str | None]
    default_prompt: str
    similarity: str | None
    chat_template: str | None
    special_tokens: dict[str, str] = {}
    """The variables of the chat template."""
    tidies_spaces: bool = False
    """Whether decoding removes the space before punctuation."""
    unwritten: tuple[int, ...] = ()
    """The tokens that decoding always leaves out, such as Whisper's timestamps."""


class ImageSpec(Record, frozen=True):
    """The steps from a picture to the model's input, in their order."""

    channels: int
    resize: Literal["none", "stretch", "shortest", "within", "letterbox", "unsmoothed"] = "none"
    """See ``images.resized``."""
    size: Size = (0, 0)
    resample: int = 2
    """The number of one of Pillow's filters."""
    resizes_as: Literal["pillow", "torchvision"] = "pillow"
    """The library whose rounding is followed."""
    multiple: int = 1
    """Each side is rounded down to a multiple of this."""
    crop: Size | None = None
    rounds_crop: bool = False
    """Whether an odd margin is halved as in torchvision, and not rounded down."""
    is_bgr: bool = False
    white: float = 255
    """Values are divided by this."""
    mean: tuple[float, ...] = (0,)
    std: tuple[float, ...] = (1,)
    pad: Size | None = None
    """Zeros are added below and to the right, up to this size."""


class MelSpec(Record, frozen=True):
    """Whisper's log-mel spectrogram. Lengths are in samples."""

    bands: int
    frame: int
    hop: int
    window: int
    """Every recording is padded to this length."""


class AudioSpec(Record, frozen=True):
    sampling_rate: int
    do_normalize: bool
    """Whether a wave is given a mean of 0 and a variance of 1."""
    return_attention_mask: bool
    mel: MelSpec | None = None


class Preprocessing(Record, frozen=True):
    """A model has the parts that it uses. Whisper has two, and a model of plain tensors none."""

    tokenizer: TokenizerSpec | None = None
    images: ImageSpec | None = None
    audio: AudioSpec | None = None
    needs_transformers: bool = False
    """Whether the model's processor does something that these parts cannot describe."""
