"""Weights from files, folders and URLs, and every way in which they can fail to fit."""

import errno
import hashlib
import json
import pickle
import subprocess
import sys
from argparse import Namespace
from copy import deepcopy
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from pydantic import TypeAdapter, ValidationError
from safetensors.torch import load_file, save, save_file, save_model
from torch import nn

from pipeline import PipelineError
from pipeline.core.cache import Cache
from pipeline.models.checkpoints import find_checkpoint
from pipeline.models.checkpoints.files import _fetch
from pipeline.models.checkpoints.options import WeightsChoice, WeightsOptions
from tests.parallel_worker import fused_vit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
IMAGES = {"image_size": 16, "patch_size": 4, "num_labels": 10}
VIT = {**LAYERS, **IMAGES, "intermediate_size": 64}


def scrambled(model):
    """Fresh biases and norms are all alike, which would hide a swap."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def small():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))


def assert_holds(model, state):
    torch.testing.assert_close(dict(model.state_dict()), dict(state), rtol=0, atol=0)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


class Touch:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.fixture
def state():
    return dict(scrambled(small()).state_dict())


@pytest.fixture
def find(tmp_path):
    def find(source, **options):
        if isinstance(source, dict):
            torch.save(source, tmp_path / "saved.pt")
            source = tmp_path / "saved.pt"
        options = WeightsOptions(source=str(source), **options)
        return find_checkpoint(options, Cache(tmp_path / "cache"))

    return find


@pytest.fixture
def load(find):
    def load(source, model=None, **options):
        model = small() if model is None else model
        find(source, **options).load_into(model)
        return model.eval()

    return load


@pytest.fixture
def refused(load):
    """Checks for one line that names the cause, and that the model is as it was."""

    def refused(cause, source, model=None, **options):
        model = small() if model is None else model
        before = deepcopy(model.state_dict())
        with pytest.raises(PipelineError, match=f"^weights.*{cause}") as error:
            load(source, model, **options)
        assert "\n" not in str(error.value)
        assert_holds(model, before)
        return str(error.value)

    return refused


@pytest.fixture(scope="module")
def vit():
    return scrambled(transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)))


@pytest.fixture
def server(state):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            self.send_response(404 if self.path.startswith("/absent") else 200)
            self.send_header("Content-Length", str(len(server.body)))
            self.end_headers()
            self.wfile.write(server.body[:100] if self.path == "/cut" else server.body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.requests = save(state), 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_string_is_the_source():
    assert TypeAdapter(WeightsChoice).validate_python("/w.pt") == WeightsOptions(source="/w.pt")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": "http://127.0.0.1/w.pt"}, "needs the file's sha256"),
        ({"source": "file:///w.pt", "sha256": "0" * 64}, "must start with http"),
        ({"sha256": "abc"}, "64 hexadecimal"),
        ({"sha256": "../" * 21 + "0"}, "64 hexadecimal"),
        ({"key_map": {"(": ""}}, "bad rule"),
        ({"key_map": {"a": r"\1"}}, "bad rule"),
        ({"key_map": {"a": r"\g<name>"}}, "bad rule"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(ValidationError, match=cause):
        WeightsOptions(**{"source": "/w.pt", **options})


def test_finding_a_checkpoint_does_not_import_torch(tmp_path, state):
    dcp.save(state, checkpoint_id=tmp_path / "w")
    code = """if True:
        import pathlib, sys
        from pipeline.models.checkpoints import Cache, WeightsOptions, find_checkpoint
        folder = pathlib.Path(sys.argv[1])
        assert find_checkpoint(WeightsOptions(source=str(folder / "w")), Cache(folder)).fingerprint
        sys.exit("torch" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 0


def test_the_fingerprint_follows_content_and_rules(find, state, tmp_path):
    for name in ("a", "b"):
        save_file(state, tmp_path / name)
    assert find(tmp_path / "a").fingerprint == find(tmp_path / "b").fingerprint
    save_file(small().state_dict(), tmp_path / "b")
    maps = [{}, {"a": "b", "b": "c"}, {"b": "c", "a": "b"}, {"a": None}, {"a": ""}]
    found = [find(tmp_path / "b"), *(find(tmp_path / "a", key_map=rules) for rules in maps)]
    assert len({checkpoint.fingerprint for checkpoint in found}) == 6


@pytest.mark.parametrize("write", [torch.save, lambda c, path: dcp.save(c, checkpoint_id=path)])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3, "args": Namespace(lr=0.1)},
        lambda state: {"app": {"model": state, "optim": {"step": torch.ones(1)}}},
        lambda state: {**state, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda state: {"model": {f"_orig_mod.module.{k}": v for k, v in state.items()}},
        lambda state: {k.replace(".", "._orig_mod."): v for k, v in state.items()},
    ],
)
def test_training_wrappers_are_removed(load, state, tmp_path, write, wrap):
    write(wrap(state), tmp_path / "w")
    assert_holds(load(tmp_path / "w"), state)


def test_a_model_may_have_a_child_called_module(load, state):
    state = {f"module.{key}": tensor for key, tensor in state.items()}
    assert_holds(load(state, nn.ModuleDict({"module": small()})), state)


def test_an_old_half_precision_file_loads(load, state, tmp_path):
    old = {key: tensor.half() for key, tensor in state.items() if "num_batches" not in key}
    torch.save(old, tmp_path / "w", _use_new_zipfile_serialization=False)
    assert_holds(load(tmp_path / "w"), state | {key: item.float() for key, item in old.items()})


def test_tied_weights_are_stored_once(load, refused, tmp_path):
    def tied():
        model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
        model[1].weight = model[0].weight
        return model

    original = tied()
    save_model(original, tmp_path / "w")
    assert len(load_file(tmp_path / "w")) == 1
    assert_holds(load(tmp_path / "w", tied()), original.state_dict())
    refused("ties", {"0.weight": torch.ones(5, 3), "1.weight": torch.zeros(5, 3)}, tied())


def test_rules_rename_in_order_and_drop(load, state):
    stored = {f"net_{key}": tensor for key, tensor in state.items()} | {"ema.x": torch.ones(1)}
    rules = {r"^net_(\d)": r"step\1", "^step": "", r"^ema\.": None}
    assert_holds(load(stored, key_map=rules), state)


def test_keys_that_do_not_fit_are_named(refused, state):
    refused("missing keys '2.bias'", state, key_map={"2.bias": None})
    refused("left-over keys 'extra'", state | {"extra": torch.ones(1)})
    refused(r"'2.bias' has shape \[3\] instead of \[2\]", state | {"2.bias": torch.ones(3)})
    refused("'2.bias' has type torch.int8", state | {"2.bias": torch.ones(2, dtype=torch.int8)})
    refused("meta or sparse tensors: '2.bias'", state | {"2.bias": torch.ones(2, device="meta")})
    refused("'0.bias' and '2.bias' both become", state, key_map={"2.bias": "0.bias"})


@pytest.mark.parametrize("spelling", ["hub", "shards", "bin", "memory"])
def test_a_hugging_face_vit_loads_into_both_implementations(load, vit, tmp_path, capsys, spelling):
    source = tmp_path / "vit"
    vit.save_pretrained(source, max_shard_size="20KB" if spelling == "shards" else "1GB")
    if spelling == "shards":
        assert len(list(source.glob("*.safetensors"))) > 2
    elif spelling == "bin":
        stored = load_file(source / "model.safetensors")
        assert "vit.encoder.layer.0.attention.attention.query.weight" in stored
        torch.save(stored, source / "pytorch_model.bin")
        (source / "model.safetensors").unlink()
    elif spelling == "memory":
        source = dict(vit.state_dict())
        assert "vit.layers.0.attention.q_proj.weight" in source
    pixels = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(load(source, fused_vit())(pixels), vit(pixels).logits)
    assert_holds(load(source, type(vit)(vit.config)), vit.state_dict())
    assert "LayerNorm eps" not in capsys.readouterr().err


def test_another_layer_norm_eps_is_mentioned(load, vit, capsys):
    model = fused_vit()
    model.norm.eps = 1e-6
    load(dict(vit.state_dict()), model)
    assert "LayerNorm eps is 1e-06" in capsys.readouterr().err


def test_a_vit_that_does_not_fit_is_refused(refused, vit):
    state, key = dict(vit.state_dict()), "vit.layers.1.attention.k_proj.bias"
    refused("missing parts.*blocks.1.attn.qkv.bias:k", state, fused_vit(), key_map={key: None})
    refused("wrong shape", state | {key: torch.ones(5)}, fused_vit())
    pooled = state | {"vit.pooler.dense.bias": torch.ones(32)}
    for model in (fused_vit(), type(vit)(vit.config)):
        refused("left-over keys 'vit.pooler.dense.bias'", pooled, model)


def test_rules_can_fuse_for_another_implementation(load):
    parts = {f"{name}.weight": torch.randn(4, 4) for name in ("value", "query", "key", "out_proj")}
    rules = {r"^([qkv])\w+\.weight": r"in_proj_weight:\1"}
    model = load(parts, nn.MultiheadAttention(4, 2, bias=False), key_map=rules)
    expected = torch.cat([parts[f"{name}.weight"] for name in ("query", "key", "value")])
    assert torch.equal(model.in_proj_weight, expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Dinov2ForImageClassification", {**LAYERS, **IMAGES, "use_swiglu_ffn": True}),
        ("SwinForImageClassification", {**IMAGES, "depths": [1], "window_size": 2}),
        ("BertForMaskedLM", {**LAYERS, "intermediate_size": 8, "vocab_size": 20}),
        ("TimmWrapperForImageClassification", {"architecture": "test_resnet", "num_labels": 3}),
    ],
)
def test_a_transformers_model_accepts_its_own_files(load, tmp_path, kind, settings):
    kind = getattr(transformers, kind)
    original = scrambled(kind(kind.config_class(**settings)))
    original.save_pretrained(tmp_path / "hub")
    assert_holds(load(tmp_path / "hub", kind(original.config)), original.state_dict())


def test_legacy_bert_names_and_buffers_are_understood(load):
    config = transformers.BertConfig(**LAYERS, intermediate_size=8, vocab_size=20)
    state = scrambled(transformers.BertModel(config)).state_dict()
    old = {
        "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): item
        for key, item in state.items()
    }
    old["bert.embeddings.position_ids"] = torch.arange(512)[None]
    assert_holds(load(old, transformers.BertModel(config)), state)


def test_pickled_code_is_never_run(refused, state, tmp_path):
    payload = Touch(tmp_path / "ran")
    refused("needs pickled code", state | {"payload": payload})
    dcp.save(state, checkpoint_id=tmp_path / "w")
    with (tmp_path / "w/__0_0.distcp").open("r+b") as shard:
        torch.save(payload, shard, _use_new_zipfile_serialization=False)
    refused("not plain tensors", tmp_path / "w")
    (tmp_path / "w/.metadata").write_bytes(pickle.dumps(payload))
    refused("needs pickled code", tmp_path / "w")
    assert not payload.path.exists()


def test_pickled_entries_beside_sharded_weights_are_not_read(load, state, tmp_path):
    dcp.save({**state, "payload": Touch(tmp_path / "ran")}, checkpoint_id=tmp_path / "w")
    assert_holds(load(tmp_path / "w"), state)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize("name", ["w.pt", "w.safetensors", "w/.metadata", "w/__0_0.distcp"])
def test_truncated_files_are_refused(refused, state, tmp_path, name, kept):
    torch.save(state, tmp_path / "w.pt")
    save_file(state, tmp_path / "w.safetensors")
    dcp.save(state, checkpoint_id=tmp_path / "w")
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(len(content) * kept)])
    refused("(truncated|cannot read)", tmp_path / name.partition("/")[0])


def test_incomplete_folders_are_refused(refused, state, vit, tmp_path):
    refused("does not exist", tmp_path / "absent")
    refused("holds none of", tmp_path)
    vit.save_pretrained(tmp_path / "hub", max_shard_size="20KB")
    next((tmp_path / "hub").glob("model-00002-*")).unlink()
    refused("not in its folder: 'model-00002", tmp_path / "hub")
    metadata = dcp.save(state, checkpoint_id=tmp_path / "w")
    metadata.state_dict_metadata["2.bias"].chunks.clear()
    (tmp_path / "w/.metadata").write_bytes(pickle.dumps(metadata))
    refused("do not cover all of '2.bias'", tmp_path / "w")
    (tmp_path / "w/__0_0.distcp").unlink()
    refused("not in its folder: '__0_0.distcp'", tmp_path / "w")


@pytest.mark.parametrize("name", ["../other/{}", "{root}/other/{}", "inner/../../other/{}"])
def test_an_index_cannot_name_a_shard_outside_its_folder(refused, state, tmp_path, name):
    folder = tmp_path / "w"
    (folder / "inner").mkdir(parents=True)
    metadata = dcp.save(state, checkpoint_id=tmp_path / "other")
    save_file(state, tmp_path / "other/model.safetensors")
    shard, index = name.format("model.safetensors", root=tmp_path), "model.safetensors.index.json"
    (folder / index).write_text(json.dumps({"weight_map": dict.fromkeys(state, shard)}))
    refused("not in its folder", folder)
    refused("Name its folder", folder / index)
    for part in metadata.storage_data.values():
        part.relative_path = name.format("__0_0.distcp", root=tmp_path)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    refused("not in its folder", folder)


def test_a_local_checksum_is_verified(load, refused, state, tmp_path):
    save_file(state, tmp_path / "w")
    right = sha256((tmp_path / "w").read_bytes())
    assert_holds(load(tmp_path / "w", sha256=right.upper()), state)
    refused(f"sha256 .* is {right}, not 0", tmp_path / "w", sha256="0" * 64)
    refused("is a folder", tmp_path, sha256=right)


def test_a_url_is_fetched_once_and_again_if_the_copy_rots(find, load, server, state):
    url, checksum = f"{server.url}/w", sha256(server.body)
    (copy,) = find(url, sha256=checksum).files
    assert_holds(load(url, sha256=checksum), state)
    assert server.requests == 1
    copy.write_bytes(bytes(len(server.body)))
    assert_holds(load(url, sha256=checksum), state)
    assert server.requests == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_not_blamed_on_the_server(server, tmp_path):
    server.body *= 100
    (tmp_path / "checkpoint").symlink_to("/dev/full")
    with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
        _fetch(server.url, "0" * 64, tmp_path)


@pytest.mark.parametrize(
    ("path", "cause"), [("w?secret", "sha256"), ("absent?secret", "404"), ("cut", "bytes early")]
)
def test_a_failed_download_leaves_nothing(refused, server, tmp_path, path, cause):
    assert "?secret" not in refused(cause, f"{server.url}/{path}", sha256="0" * 64)
    assert {path.suffix for path in (tmp_path / "cache/weights").iterdir()} <= {".lock"}
