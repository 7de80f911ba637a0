"""One rank of `transformers` under PyTorch's FSDP. It writes `training.json` as burnring does."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from reference import count, load, read_sequences, summed_loss, update
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

TYPES = {"f32": None, "bf16": torch.bfloat16}


def main(flags: argparse.Namespace) -> None:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    is_on_card = flags.device == "cuda"
    if is_on_card:
        torch.cuda.set_device(rank % torch.cuda.device_count())
    # The ranks share a host, and PyTorch would otherwise listen on other interfaces too.
    if sys.platform == "linux":
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    flags.out.mkdir(exist_ok=True)
    store = (flags.out / "store").absolute().as_uri()
    dist.init_process_group("nccl" if is_on_card else "gloo", store, world_size=ranks, rank=rank)

    model, sequences = load(flags.model).train(), read_sequences(flags.tokens)
    if flags.recompute:
        model.gradient_checkpointing_enable()
    mesh = init_device_mesh(flags.device, (ranks,))
    policy = MixedPrecisionPolicy(TYPES[flags.precision], reduce_dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0, fused=True)

    counted, seconds, losses = sum(map(count, sequences)), [], []
    for step in range(1, flags.steps + 1):
        start = time.perf_counter()
        loss = summed_loss(model, sequences[rank], counted)
        torch.autograd.backward(loss * ranks)
        # The one read of a step, where burnring has it too.
        losses.append(loss.item())
        update(model, optimizer, 2e-5, step, flags.steps)
        seconds.append(time.perf_counter() - start)

    sums = torch.tensor(losses, device=flags.device)
    peak = torch.tensor(torch.cuda.max_memory_reserved() if is_on_card else 0, device=flags.device)
    dist.all_reduce(sums)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        record = {"losses": sums.tolist(), "step_seconds": seconds, "precision": flags.precision}
        record["gpu_bytes"] = peak.item() or None
        (flags.out / "training.json").write_text(json.dumps(record))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("tokens", type=Path, help="one packed sequence for each rank")
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--precision", choices=TYPES, default="f32")
    parser.add_argument("--recompute", action="store_true")
    main(parser.parse_args())
