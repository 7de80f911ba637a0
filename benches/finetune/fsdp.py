"""One rank of `transformers` under PyTorch's FSDP. Rank 0 prints the seconds of each step."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from reference import count, load, read_sequences, summed_loss, update
from torch.distributed.fsdp import fully_shard


def main(name: str, tokens: Path, steps: int) -> None:
    dist.init_process_group("gloo")
    model, sequences = load(name).train(), read_sequences(tokens)
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.0)
    counted, seconds = sum(map(count, sequences)), []
    for step in range(1, steps + 1):
        start = time.perf_counter()
        for examples in sequences[dist.get_rank() :: dist.get_world_size()]:
            torch.autograd.backward(summed_loss(model, examples, counted) * dist.get_world_size())
        update(model, optimizer, 2e-5, step, steps)
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(json.dumps(seconds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
