"""PyTorch's side of the timings. pytorch.rs runs it with `describe`, or with `BACKEND STORE`."""

import json
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import TextIO

import torch
import torch.distributed as dist


def main() -> None:
    # Libraries write to standard output too, so the replies get it to themselves.
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        if sys.argv[1] == "describe":
            json.dump(describe(), replies)
        else:
            serve(sys.argv[1], Path(sys.argv[2]), replies)


def describe() -> dict[str, object]:
    found: dict[str, object] = {"version": torch.__version__}
    if torch.cuda.is_available() and dist.is_nccl_available():
        version: Callable[[], tuple[object, ...]] = torch.cuda.nccl.version
        found["nccl_version"] = ".".join(map(str, version()[:3]))
        # Importing PyTorch has loaded its NCCL, wherever the wheel or the system keeps that.
        maps = Path("/proc/self/maps").read_text().splitlines()
        files = (line.split(maxsplit=5)[-1] for line in maps if "/libnccl.so" in line)
        found["nccl_file"] = next(files, None)
    return found


def serve(backend: str, store: Path, replies: TextIO) -> None:
    """Answers each line of `COLLECTIVE LENGTH CALLS` with the seconds that the calls took."""
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    synchronize = torch.cuda.synchronize if backend == "nccl" else torch.cpu.synchronize
    dist.init_process_group(
        backend, store.as_uri(), timeout=timedelta(minutes=2), world_size=ranks, rank=rank
    )
    for request in sys.stdin:
        collective, length, calls = request.split()
        call = bind(collective, int(length), device)
        synchronize()
        start = time.perf_counter()
        for _ in range(int(calls)):
            call()
        synchronize()
        print(time.perf_counter() - start, file=replies, flush=True)


@lru_cache(maxsize=1)
def bind(collective: str, length: int, device: torch.device) -> Callable[[], object]:
    # Zeros stay finite however often they are summed in place.
    whole = torch.zeros(length, device=device)
    share = torch.zeros(length // dist.get_world_size(), device=device)
    # The older names are deprecated, and warn in every call.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    calls: dict[str, Callable[[], object]] = {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(all_gather, whole, share),
        "reduce_scatter": partial(reduce_scatter, share, whole),
    }
    return calls[collective]


if __name__ == "__main__":
    main()
