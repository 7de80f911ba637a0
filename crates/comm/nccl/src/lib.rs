//! The card backend over NVIDIA's NCCL.
//!
//! NCCL is loaded at run time, so this builds with none installed. This crate is a part of `burnring`,
//! and only what that crate re-exports is stable.
//!
//! It has never run on a real card. The comment in `tests/nccl/main.rs` says what has been tested.
//!
//! # Starting
//!
//! A copy of NCCL that the process has loaded already is shared. Versions before 2.27 are refused,
//! because their non-blocking calls are tied to one thread. So is `NCCL_COMM_BLOCKING=1`, with
//! which NCCL could hang. NCCL needs a card for each rank, unless it is 2.30 or later and has
//! `NCCL_MULTI_RANK_GPU_ENABLE=1`.
//!
//! A group starts NCCL in its first call that has a tensor on every rank's card, within
//! `BURNRING_CONNECT_TIMEOUT`. It then sums 1 MiB both through NCCL and natively, within 60 s,
//! since a broken path between cards can give wrong sums or hang. With `BURNRING_BACKEND=auto`, a
//! group of one starts no NCCL, and its tensors stay where they are. With a backend other than
//! `auto` or `nccl`, tensors go through the host.
//!
//! `NCCL_SOCKET_IFNAME` is set to the job's interface, which is loopback on one host, unless the
//! environment has it. That overrides `nccl.conf`, but has no effect if another framework has
//! started NCCL first. `NCCL_IB_HCA` chooses InfiniBand adapters as usual.
//!
//! # Calls
//!
//! One native round compares the ranks' calls while the card computes, and carries the sizes of a
//! gather, a scatter or an all-to-all. A differentiable collective takes two more rounds. If some
//! rank's payload is not on its card, three rounds find that out, and all ranks go through the
//! host. Payloads in host memory never touch NCCL, so `burnring bench` does not time it.
//!
//! An input's memory is held until the work is done, and a result overwrites it only if no clone is
//! left. The results of a gather or an all-to-all share one allocation. A communicator that can be
//! aborted safely must not block, and for such a one NCCL starts a thread in each call. What that
//! costs short calls has not been measured.
//!
//! NCCL computes sums and products of floats and of 8, 32 and 64-bit integers, the minimum and
//! maximum of those integers, and any and all of bools. A mean of floats is NCCL's sum, divided on
//! the card, with f16 summed as f32. NCCL's own average is not used, since it multiplies each input
//! by a rounded 1/n. The minimum and maximum of floats, where NCCL would drop a NaN, go through the
//! host, and so do bitwise reductions, 16-bit integers and means of integers.
//!
//! A message of more than 64 KiB stays on the cards if the receiver asks for it on the card that
//! its group uses. Its receive uses it up even if there is no memory for it. A shorter message goes
//! through the host, since it must not wait for its receiver and must outlive its sender. Those of
//! pipelines and ring attention stay on the cards at any length.
//!
//! Groups that share a card take turns, so any threads may use them in any order, but their work
//! does not overlap on the card. Communicators that the program makes itself are not part of that
//! order.
//!
//! # Failures
//!
//! Mismatched calls and errored inputs are found in the native round, as on the host. Later
//! failures are for the group's watchdog, which also aborts the communicator when the group ends.
//!
//! - The results of unfinished calls are filled with bytes of `0xff`: NaN in floats, and -1 or the
//!   greatest value in integers. `synchronize` still succeeds if all the work had finished before.
//! - A rank that has no memory for a result ends the group, since the others have queued their
//!   parts.
//! - If the card has not stopped 10 s after an abort, the waits end with a warning, and the memory
//!   of those calls is never released.
//! - Handing a tensor over waits, with no deadline, for Burn's own thread to launch what it has
//!   queued. So a card that is stuck in one of Burn's kernels can hold its own rank there.

mod arithmetic;
mod backend;
mod bindings;
mod communicator;
mod environment;
mod launch;
mod start;

use burnring_core::CommResult;

pub use burnring_cuda::{API, CudaBuffer, card_count, card_for, has_driver};
pub use start::open;

/// Loads NCCL and returns its version, such as `2.30.7`. That needs no driver and no card.
pub fn version() -> CommResult<String> {
    bindings::Nccl::get()?.version()
}

/// Fails if NCCL is certain not to start on this machine.
pub fn check_machine() -> CommResult<()> {
    environment::check().and_then(|()| card_count().map(drop))
}
