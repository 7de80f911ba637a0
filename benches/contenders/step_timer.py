"""One rank of PyTorch in `cargo xtask bench-train`, with the model and method of `step-timer`."""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

VOCABULARY, WIDTH, CONTEXT, WARM_UP_ROUNDS = 256, 256, 64, 3


def new_model() -> nn.Sequential:
    layers = (
        nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True
        )
        for _ in range(4)
    )
    return nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *layers, nn.Linear(WIDTH, VOCABULARY))


def distributed(model: nn.Sequential, is_sharded: bool) -> nn.Module:
    if not is_sharded:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in [*model, model]:
        fully_shard(block, mesh=mesh)
    return model


def stepper(model: nn.Module, tokens: Tensor) -> Callable[[], float]:
    """Returns what takes a step, and gives the seconds of its backward pass."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step() -> float:
        logits = model(tokens[:, :-1])
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        start = time.perf_counter()
        torch.autograd.backward(loss)
        backward = time.perf_counter() - start
        optimizer.step()
        optimizer.zero_grad()
        return backward

    return step


def timed(work: Callable[[], object]) -> tuple[float, object]:
    """The seconds until all ranks have done `work`, and its result."""
    dist.barrier()
    start = time.perf_counter()
    result = work()
    dist.barrier()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--fsdp", action="store_true")
    orders = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")

    plain = new_model()
    gradients = torch.zeros(sum(weight.numel() for weight in plain.parameters()))
    torch.manual_seed(0)
    model = distributed(new_model(), orders.fsdp)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(VOCABULARY, (orders.batch, CONTEXT + 1))
    steps = [("alone", stepper(plain, tokens)), ("synced", stepper(model, tokens))]

    rounds = []
    for _round in range(WARM_UP_ROUNDS + orders.rounds):
        steps.reverse()
        times = {name: timed(step) for name, step in steps}
        (alone, backward), (synced, _) = times["alone"], times["synced"]
        transfer = timed(lambda: dist.all_reduce(gradients))[0]
        rounds.append(
            {"alone": alone, "backward": backward, "synced": synced, "transfer": transfer}
        )
    if dist.get_rank() == 0:
        orders.output.write_text(json.dumps(rounds[WARM_UP_ROUNDS:]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
