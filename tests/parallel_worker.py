"""Runs both layouts in four gloo processes. Usage: parallel_worker.py FOLDER."""

import sys
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy

from pipeline.core.cache import Cache
from pipeline.models.checkpoints import find_checkpoint
from pipeline.models.checkpoints.options import WeightsOptions

PROCESSES = 4


def fused_vit():
    norm = partial(nn.LayerNorm, eps=1e-12)
    sizes = {"embed_dim": 32, "depth": 2, "num_heads": 4, "mlp_ratio": 2}
    return VisionTransformer(img_size=16, patch_size=4, num_classes=10, norm_layer=norm, **sizes)


def loaded(source, cache):
    model = fused_vit()
    find_checkpoint(WeightsOptions(source=str(source)), Cache(cache)).load_into(model)
    return model


class Half(nn.Module):
    """A pipeline stage, whose parameters keep the names that they have in the whole model."""

    def __init__(self, vit, index):
        super().__init__()
        self.index = index
        self.blocks = nn.ModuleDict({str(index): vit.blocks[index]})
        for name in [("patch_embed", "cls_token", "pos_embed"), ("norm", "head")][index]:
            setattr(self, name, getattr(vit, name))

    def forward(self, x):
        if self.index == 1:
            return self.head(self.norm(self.blocks["1"](x))[:, 0])
        tokens = torch.cat([self.cls_token.expand(len(x), -1, -1), self.patch_embed(x)], dim=1)
        return self.blocks["0"](tokens + self.pos_embed)


def tensor_parallel(model, mesh, pixels, labels):
    plan = {
        # A split of the fused rows does not fall between heads, so attention sees them all.
        "blocks.*.attn.qkv": ColwiseParallel(output_layouts=Replicate()),
        "blocks.*.attn.proj": RowwiseParallel(input_layouts=Replicate()),
        "blocks.*.mlp.fc1": ColwiseParallel(),
        "blocks.*.mlp.fc2": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh["tensor"], plan)
    fully_shard(model, mesh=mesh["data"])
    logits = model(pixels)
    cross_entropy(logits, labels).backward()
    return model, logits


def pipeline_parallel(model, mesh, pixels, labels):
    index = mesh["pipeline"].get_local_rank()
    half = fully_shard(Half(model, index), mesh=mesh["data"])
    stage = PipelineStage(half, index, 2, torch.device("cpu"), group=mesh["pipeline"].get_group())
    schedule = ScheduleGPipe(stage, n_microbatches=2, loss_fn=cross_entropy)
    return half, schedule.step(target=labels) if index else schedule.step(pixels)


LAYOUTS = {"tensor": tensor_parallel, "pipeline": pipeline_parallel}


def run_layout(layout, folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", layout))
    batch = [t.chunk(2)[mesh["data"].get_local_rank()] for t in torch.load(folder / "batch.pt")]
    model, logits = LAYOUTS[layout](loaded(folder / "hub", folder / "cache"), mesh, *batch)
    if logits is not None:
        parts = [torch.empty_like(logits) for _ in range(2)]
        dist.all_gather(parts, logits.detach(), group=mesh["data"].get_group())
        gradients = {name: p.grad.full_tensor() for name, p in model.head.named_parameters()}
        results = {"logits": torch.cat(parts), **gradients}
        torch.save(results, folder / f"{layout}-{dist.get_rank()}.pt")
    # A step of size zero gives the optimizer a state to save, and leaves the weights alone.
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    optimizer.step()
    weights, momenta = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": momenta}, checkpoint_id=folder / layout)


def main(rank, folder):
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), PROCESSES)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=PROCESSES, timeout=timedelta(minutes=3)
    )
    for layout in LAYOUTS:
        run_layout(layout, folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forking shares the imports, which take longer than the work. One failure stops all four.
    torch.multiprocessing.start_processes(
        main, (Path(sys.argv[1]),), PROCESSES, start_method="fork"
    )
