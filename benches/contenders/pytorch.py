"""Gloo through torch.distributed, as a contender. harness.h describes the harness."""

import ctypes
import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist


class Case(ctypes.Structure):
    """`struct bench_case`."""

    _fields_ = (
        ("collective", ctypes.c_int),
        ("rank", ctypes.c_int),
        ("ranks", ctypes.c_int),
        ("count", ctypes.c_size_t),
        ("block", ctypes.c_size_t),
        ("calls", ctypes.c_size_t),
        ("input", ctypes.c_void_p),
        ("output", ctypes.c_void_p),
        ("input_len", ctypes.c_size_t),
        ("output_len", ctypes.c_size_t),
        ("algorithm", ctypes.c_char * 64),
    )


def main() -> None:
    harness = ctypes.CDLL(os.environ["BENCH_HARNESS"])
    harness.harness_next_case.restype = ctypes.c_bool
    harness.harness_next_batch.restype = ctypes.c_bool
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["BENCH_INTERFACE"]
    dist.init_process_group(
        "gloo",
        init_method=f"file://{os.environ['BENCH_FOLDER']}/store",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    harness.harness_join(f"PyTorch {torch.__version__}".encode(), None)

    case = Case()
    pointer = ctypes.byref(case)
    with torch.no_grad():
        while harness.harness_next_case(pointer):
            call, calls = bind(case), range(case.calls)
            while harness.harness_next_batch(pointer):
                for _ in calls:
                    call()
    dist.destroy_process_group()


def bind(case: Case) -> Callable[[], object]:
    source = view(case.input, case.input_len)
    target = view(case.output, case.output_len)

    def blocks_on_root(whole: torch.Tensor) -> list[torch.Tensor] | None:
        return list(whole.chunk(case.ranks)) if case.rank == 0 else None

    # The older names are deprecated, and warn in every call.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    # In the order of `enum collective`.
    calls: list[Callable[[], object]] = [
        partial(dist.all_reduce, source),
        partial(dist.broadcast, source, 0),
        partial(dist.reduce, source, 0),
        partial(all_gather, target, source),
        partial(reduce_scatter, target, source),
        partial(dist.all_to_all_single, target, source),
        partial(dist.gather, source, blocks_on_root(target), 0),
        partial(dist.scatter, target, blocks_on_root(source), 0),
        dist.barrier,
    ]
    collective: int = case.collective
    return calls[collective]


def view(address: int, length: int) -> torch.Tensor:
    if length == 0:
        return torch.empty(0)
    memory = (ctypes.c_float * length).from_address(address)
    return torch.frombuffer(memory, dtype=torch.float32)


if __name__ == "__main__":
    main()
