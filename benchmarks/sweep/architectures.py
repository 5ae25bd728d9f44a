"""The models of the sweep, each with the options that make it tiny."""

from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import nn
from torchvision import models as tv

CLASSES, VOCABULARY, POSITIONS, SIDE = 10, 200, 256, 64
START, PAD, END = 0, 1, 2

Options = dict[str, Any]

_TRANSFORMER: Options = {
    **dict.fromkeys(("hidden_size", "embedding_size", "word_embed_proj_dim"), 64),
    **dict.fromkeys(("intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "d_inner"), 128),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), 128),
    **dict.fromkeys(("num_attention_heads", "decoder_attention_heads"), 4),
    **dict.fromkeys(("head_dim", "d_head", "d_kv"), 16),
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
}
_TOKENS: Options = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": POSITIONS,
    **dict.fromkeys(("bos_token_id", "cls_token_id", "decoder_start_token_id"), START),
    **dict.fromkeys(("eos_token_id", "sep_token_id"), END),
    **dict.fromkeys(("pad_token_id", "pad_index"), PAD),
}
_ONE: Options = {"num_hidden_layers": 1}
# Windows are longer than the traced text, and shorter than the fresh ones.
_SLIDING: Options = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"]}
_RELATIVE: Options = {
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": ["p2c", "c2p"],
    "pooler_hidden_size": 64,
}

TEXT: dict[str, Options] = {
    "albert": {},
    "bart": {"encoder_layers": 1, "decoder_layers": 1} | _ONE,
    "bert": {},
    "big_bird": {"block_size": 8, "num_random_blocks": 1},
    "bloom": _ONE,
    "convbert": _ONE,
    "deberta": _RELATIVE | _ONE,
    "deberta-v2": _RELATIVE | {"position_buckets": 32} | _ONE,
    "distilbert": {},
    "electra": {"embedding_size": 32},
    "esm": {"position_embedding_type": "rotary"} | _ONE,
    "falcon": _ONE,
    "fnet": _ONE,
    "funnel": {"block_sizes": [1, 1], "num_hidden_layers": None},
    "gemma2": _SLIDING | {"query_pre_attn_scalar": 16},
    "gemma3_text": _SLIDING | {"query_pre_attn_scalar": 16},
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 48},
    "gpt_neox": _ONE,
    "gptj": {"rotary_dim": 8} | _ONE,
    "llama": _ONE,
    "longformer": {"attention_window": 32},
    "mistral": {"sliding_window": 48} | _ONE,
    "mixtral": {"num_local_experts": 4} | _ONE,
    "mobilebert": {"embedding_size": 32, "intra_bottleneck_size": 32} | _ONE,
    "modernbert": {"local_attention": 48},
    "mpnet": {},
    "mpt": {"max_seq_len": POSITIONS} | _ONE,
    "nomic_bert": _ONE,
    "nystromformer": _ONE,
    "opt": _ONE,
    "phi": _ONE,
    "qwen2": _ONE,
    "qwen3": _ONE,
    "roberta": {},
    "roformer": _ONE,
    "squeezebert": _ONE,
    "t5": {"num_decoder_layers": 1, "decoder_start_token_id": PAD} | _ONE,
    "xlm": _ONE,
    "xlm-roberta": _ONE,
    "xlnet": {"max_position_embeddings": None} | _ONE,
}

_VIT: Options = _TRANSFORMER | {"patch_size": 16}
_STAGES: Options = {"hidden_sizes": [32, 64], "depths": [1, 1]}
_PYRAMID: Options = _STAGES | {
    "num_encoder_blocks": 2,
    "patch_sizes": [7, 3],
    "strides": [4, 2],
    "mlp_ratios": [2, 2],
    "num_attention_heads": [1, 2],
    "sr_ratios": [4, 2],
    "sequence_reduction_ratios": [4, 2],
}
_SWIN: Options = {"embed_dim": 32, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4}

VISION: dict[str, Options] = {
    "beit": _VIT | {"use_relative_position_bias": True},
    "bit": _STAGES | {"embedding_size": 32, "num_groups": 4},
    "clip": {"vision_config": _VIT | {"image_size": SIDE}},
    "convnext": _STAGES | {"num_stages": 2},
    "convnextv2": _STAGES | {"num_stages": 2},
    "cvt": {"embed_dim": [16, 32, 64], "depth": [1, 2, 3], "num_heads": [1, 2, 4]},
    "deit": _VIT,
    "dinov2": _VIT,
    # At the usual range, its batch normalizations shrink the signal until only biases are left.
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320}
    | {"initializer_range": 1.0},
    "focalnet": _STAGES | {"embed_dim": 32},
    "hiera": {"embed_dim": 16, "depths": [1, 1, 1, 1], "image_size": [SIDE, SIDE]},
    "levit": {"hidden_sizes": [32, 48, 64], "depths": [1, 1, 1], "num_attention_heads": [2, 3, 4]},
    "mobilenet_v1": {"depth_multiplier": 0.25},
    "mobilenet_v2": {"depth_multiplier": 0.35},
    "mobilevit": {"hidden_sizes": [32, 48, 64], "neck_hidden_sizes": [16, 16, 24, 32, 48, 64, 128]},
    "mobilevitv2": {"width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
    "poolformer": _PYRAMID,
    "pvt_v2": _PYRAMID,
    "regnet": _STAGES | {"groups_width": 16},
    "resnet": _STAGES | {"embedding_size": 32},
    "segformer": _PYRAMID,
    "swin": _SWIN,
    "swinv2": _SWIN,
    "vit": _VIT,
}

_FOUR: Options = {"depths": (1, 1, 1, 1)}
_WIDTHS = (16, 32, 48, 64)
_SIZED: Options = {"img_size": SIDE}
_PLAIN: Options = _SIZED | {"embed_dim": 64, "depth": 2, "num_heads": 4}

# One model from each of these modules of timm.models.
TIMM: dict[str, Options] = {
    "beit_base_patch16_224": _PLAIN,
    "cait_xxs24_224": _PLAIN | {"depth": 1, "depth_token_only": 1},
    "convit_tiny": _SIZED | {"embed_dim": 16, "depth": 2, "local_up_to_layer": 1},
    "convmixer": {"dim": 64, "depth": 2},
    "convnext_atto": _FOUR | {"dims": _WIDTHS},
    "cs3darknet_focus_s": {},
    "davit_tiny": {"depths": (1, 1), "embed_dims": (32, 64), "num_heads": (2, 4)},
    "deit_tiny_distilled_patch16_224": _PLAIN,
    "densenet121": {"growth_rate": 16, "block_config": (2, 2)},
    "dla46_c": {"levels": [1, 1, 1, 1, 1, 1], "channels": [16, 16, 32, 32, 64, 64]},
    "dpn48b": {"k_sec": (1, 1, 1, 1), "k_r": 32, "groups": 8},
    "edgenext_xx_small": {"depths": (1, 1, 1, 1), "global_block_counts": (0, 0, 0, 1)},
    "efficientformer_l1": _FOUR | {"embed_dims": _WIDTHS, "img_size": 224},
    "efficientvit_b0": {"depths": (1, 1, 1, 1, 1), "head_widths": (128, 128)},
    "eva02_tiny_patch14_224": _PLAIN | {"patch_size": 16},
    "fasternet_t0": _FOUR | {"embed_dim": 16, "feature_dim": 128},
    "fastvit_t8": {"layers": (1, 1, 1, 1), "embed_dims": (16, 32, 64, 128)},
    "focalnet": {"depths": (1, 1), "embed_dim": 32},
    "ghostnet_050": {},
    "hgnetv2_b0": {"head_hidden_size": 128},
    "inception_next_atto": _FOUR | {"dims": _WIDTHS},
    "lcnet_035": {},
    "levit_128s": _SIZED | {"embed_dim": (32, 64), "depth": (1, 1), "num_heads": (2, 4)},
    "maxvit_pico_rw_256": _SIZED | {"embed_dim": (32, 64), "depths": (1, 1)},
    "mlp_mixer": _SIZED | {"embed_dim": 64, "num_blocks": 2},
    "mobilevit_xxs": {},
    "pit_ti_224": _SIZED | {"base_dims": [16, 16], "depth": [1, 1], "heads": [2, 4]},
    "metaformer": _FOUR | {"dims": _WIDTHS},
    "pvt_v2_b0": _FOUR | {"embed_dims": (16, 32, 40, 64)},
    "regnety_002": {},
    "repvit_m0_9": {"embed_dim": (32, 64), "depth": (2, 2)},
    "res2net50_26w_4s": {"layers": [1, 1, 1, 1], "channels": _WIDTHS},
    "resnest14d": {"channels": _WIDTHS},
    "resnetv2_18": {"layers": [1, 1, 1, 1], "channels": _WIDTHS},
    "starnet_s050": {},
    "swin_tiny_patch4_window7_224": _SIZED | _SWIN,
    "test_efficientnet": {},
    "test_mambaout": {},
    "test_nfnet": {},
    "test_resnet": {},
    "test_vit": _SIZED,
    "xcit_nano_12_p16_224": _PLAIN | {"depth": 1, "cls_attn_layers": 1},
}
# Their named variants have no options for their size.
_TIMM_CLASSES = {
    "convmixer": timm.models.ConvMixer,
    "focalnet": timm.models.FocalNet,
    "metaformer": timm.models.MetaFormer,
    "mlp_mixer": timm.models.MlpMixer,
}


def _narrow(model: nn.Module, width: int) -> nn.Module:
    """The hidden layers of AlexNet's and VGG's classifiers have no option for their size."""
    model.classifier = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, CLASSES))
    return model


def _vgg(**head: int) -> nn.Module:
    return _narrow(tv.VGG(tv.vgg.make_layers([16, "M", 32, "M", 32, "M"]), **head), 32 * 7 * 7)


def _efficientnet(first: type, **head: int) -> nn.Module:
    stages = [first(1, 3, 1, 16, 16, 1), first(4, 3, 2, 16, 24, 2)]
    stages.append(tv.efficientnet.MBConvConfig(4, 5, 2, 24, 40, 2))
    return tv.EfficientNet(stages, 0.0, **head)


def _resnet(**options: Any) -> nn.Module:
    model = tv.ResNet(tv.resnet.Bottleneck, [1, 1, 1, 1], **options)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, CLASSES)
    return model


def _without(build: Callable[..., nn.Module], *parts: str, **options: Any) -> nn.Module:
    """Without blocks that keep their input's width."""
    model = build(aux_logits=False, init_weights=False, **options)
    for part in parts:
        setattr(model, part, nn.Identity())
    return model


_swin = partial(tv.SwinTransformer, [4, 4], 32, [2, 1], [2, 4], [4, 4])
_CONVNEXT = [tv.convnext.CNBlockConfig(32, 64, 1), tv.convnext.CNBlockConfig(64, None, 1)]
_REGNET = tv.regnet.BlockParams([1, 2], [32, 64], [8, 8], [1.0, 1.0], [2, 2], 0.25)

TORCHVISION: dict[str, Callable[..., nn.Module]] = {
    "alexnet": lambda **head: _narrow(tv.alexnet(**head), 256 * 6 * 6),
    "convnext": partial(tv.ConvNeXt, _CONVNEXT),
    "densenet": partial(tv.DenseNet, 16, (2, 2), 32),
    "efficientnet": partial(_efficientnet, tv.efficientnet.MBConvConfig),
    "efficientnet_v2": partial(_efficientnet, tv.efficientnet.FusedMBConvConfig),
    "googlenet": partial(_without, tv.GoogLeNet, "inception4b", "inception4c", "inception5a"),
    "inception_v3": partial(
        _without, tv.Inception3, "Mixed_5d", "Mixed_6c", "Mixed_6d", "Mixed_6e", "Mixed_7c"
    ),
    "maxvit": partial(tv.MaxVit, (SIDE, SIDE), 16, 4, [32, 64], [1, 1], 16, 0.0),
    "mnasnet": partial(tv.MNASNet, 0.35),
    "mobilenet_v2": partial(tv.MobileNetV2, width_mult=0.35),
    "mobilenet_v3": partial(tv.mobilenet_v3_small, width_mult=0.5),
    "regnet": partial(tv.RegNet, _REGNET),
    "resnet": _resnet,
    "resnext": partial(_resnet, groups=8, width_per_group=4),
    "shufflenet_v2": partial(tv.ShuffleNetV2, [2, 2, 2], [24, 32, 48, 64, 128]),
    "squeezenet": tv.squeezenet1_1,
    "swin": _swin,
    "swin_v2": partial(
        _swin,
        block=tv.swin_transformer.SwinTransformerBlockV2,
        downsample_layer=tv.swin_transformer.PatchMergingV2,
    ),
    "vgg": _vgg,
    "vit": partial(tv.VisionTransformer, SIDE, 16, 2, 4, 64, 128),
    "wide_resnet": partial(_resnet, width_per_group=128),
}

# These do not run on smaller images.
SIDES = {"timm/efficientformer_l1": 224, "torchvision/inception_v3": 107}

NAMES = [
    *(f"transformers/{name}" for name in (*TEXT, *VISION)),
    *(f"timm/{name}" for name in TIMM),
    *(f"torchvision/{name}" for name in TORCHVISION),
]


def build(name: str) -> nn.Module:
    library, _, kind = name.partition("/")
    torch.manual_seed(0)
    if library == "timm":
        create = _TIMM_CLASSES.get(kind) or partial(timm.create_model, kind)
        return _shortened(create(num_classes=CLASSES, **TIMM[kind]))
    if library == "torchvision":
        return _shortened(TORCHVISION[kind](num_classes=CLASSES))
    if kind in VISION:
        options = {"image_size": SIDE, "num_labels": CLASSES, "architectures": []} | VISION[kind]
        config = transformers.AutoConfig.for_model(kind, **options)
        return transformers.AutoModelForImageClassification.from_config(config)
    usual = transformers.AutoConfig.for_model(kind)
    known = usual.to_dict().keys() | usual.attribute_map.keys()
    options = {key: size for key, size in (_TRANSFORMER | _TOKENS).items() if key in known}
    options = {key: value for key, value in (options | TEXT[kind]).items() if value is not None}
    options = {usual.attribute_map.get(key, key): value for key, value in options.items()}
    config = type(usual)(**options | {"num_labels": CLASSES, "pad_token_id": PAD})
    return transformers.AutoModelForSequenceClassification.from_config(config)


def _shortened(model: nn.Module) -> nn.Module:
    """In a deep model, a block that only repeats the one before it is left out."""

    def layout(block: nn.Module) -> list[tuple[str, torch.Size]]:
        return [(name, weight.shape) for name, weight in block.named_parameters()]

    if len(list(model.parameters())) > 100:
        for blocks in [part for part in model.modules() if isinstance(part, nn.Sequential)]:
            for index in reversed(range(1, len(blocks))):
                if layout(blocks[index]) and layout(blocks[index]) == layout(blocks[index - 1]):
                    blocks[index] = nn.Identity()
    return model
