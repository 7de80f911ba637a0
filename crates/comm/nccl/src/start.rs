//! Connects a group's communicator, and checks it before any payload depends on it.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::{Duration, Instant};

use burn_std::DType;
use burnring_core::{
    Backend, Bootstrap, Call, CardBackend, CardId, CommError, CommResult, ErrorKind, ReduceOp,
    Reduction,
};
use burnring_cuda::{Context, Pinned, card_count, poll};

use crate::backend::{NcclBackend, Shared};
use crate::environment;
use crate::launch::Receivers;

/// Enough words for NCCL to use the buffers that long payloads do.
const CHECKED_WORDS: usize = 256 << 10;
/// Where the cards' direct access to each other is broken, the first call often never ends.
const CHECK_LIMIT: Duration = Duration::from_secs(60);

/// Opens NCCL for one group, on this rank's `card`.
pub fn open(group: Arc<dyn Bootstrap>, card: CardId) -> CommResult<Box<dyn CardBackend>> {
    environment::prepare(&*group)?;
    let native = group.native().ok_or_else(|| {
        CommError::new(ErrorKind::InvalidCall, "NCCL can only be opened for a group")
    })?;
    let context = Context::open(card.index)?;
    let backend = NcclBackend::new(context, group.rank(), group.world_size())?;
    let mut call = Call::default();
    call.timeout = Some(group.connect_timeout());
    connect(&backend.shared, &*group, (&*native, &call))
        .and_then(|()| check_sum(&backend.shared, context, &*group, (&*native, &call)))
        .map_err(|error| with_likely_cause(error, &*group))?;
    Ok(Box::new(backend))
}

fn connect(
    shared: &Shared,
    group: &dyn Bootstrap,
    (native, call): (&dyn Backend, &Call),
) -> CommResult<()> {
    let (communicator, name) = (&shared.communicator, "NCCL's start-up");
    let mut address = if group.rank() == 0 { communicator.listen()? } else { [0; _] };
    native.broadcast(call, &mut address, 0)?;
    communicator.connect(address, group.rank(), group.world_size())?;
    poll(name, call.timeout, || group.check().and_then(|()| communicator.is_ready(name)))
}

/// Sums words that differ by rank and place, on the cards and natively.
fn check_sum(
    shared: &Shared,
    context: &'static Context,
    group: &dyn Bootstrap,
    (native, call): (&dyn Backend, &Call),
) -> CommResult<()> {
    let word =
        |index: usize| (index as u32).wrapping_mul(0x9e37_79b9).rotate_left(group.rank() as u32);
    let mut expected: Vec<u8> = (0..CHECKED_WORDS).flat_map(|at| word(at).to_ne_bytes()).collect();
    // It is freed only once the stream is known to be done with it.
    let host = std::mem::ManuallyDrop::new(Pinned::new(context, expected.len())?);
    let (bytes, on_card) = (host.prefix(expected.len()), shared.scratch.address());

    let (name, start, limit) =
        ("NCCL's first sum", Instant::now(), CHECK_LIMIT.min(group.connect_timeout()));
    let check = || match start.elapsed() > limit {
        true => Err(CommError::new(
            ErrorKind::Timeout,
            format!("{name} did not finish within {limit:?}"),
        )),
        false => group.check(),
    };
    // SAFETY: The words fit the scratch memory, and the host leaves its own alone until the stream is done.
    unsafe {
        (*bytes).copy_from_slice(&expected);
        shared.stream.upload(bytes, on_card)?;
        shared.launcher(&check).reduce(
            [on_card; 2],
            CHECKED_WORDS,
            (DType::U32, ReduceOp::Sum),
            Receivers::All,
        )?;
        shared.stream.download(on_card, bytes)?;
    }
    let done = shared.stream.record()?;
    poll(name, None, || {
        check().and_then(|()| Ok(done.is_reached()? & shared.communicator.is_ready(name)?))
    })?;
    let _host = std::mem::ManuallyDrop::into_inner(host);

    native.all_reduce(call, &mut expected, Reduction::new(DType::U32, ReduceOp::Sum)?)?;
    // SAFETY: The stream is done.
    if unsafe { &*bytes } != expected {
        let message =
            format!("{name} is wrong; NCCL_P2P_DISABLE=1 avoids the cards' direct access");
        return Err(CommError::new(ErrorKind::Backend, message));
    }
    Ok(())
}

fn with_likely_cause(error: CommError, group: &dyn Bootstrap) -> CommError {
    let is_here = |rank: &usize| group.host_of(*rank) == group.host_of(group.rank());
    if card_count() != Ok(1) || (0..group.world_size()).filter(is_here).count() == 1 {
        return error;
    }
    let message = format!(
        "{error} (this rank sees only one card: NCCL needs one for each rank, and cannot reach cards \
         that `srun --gpus-per-task` hides, so ask for --gpus-per-node instead)"
    );
    CommError::new(error.kind(), message)
}
