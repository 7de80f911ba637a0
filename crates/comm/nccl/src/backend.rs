use std::any::Any;
use std::sync::{Arc, Once, OnceLock};

use burn_std::DType;
use burnring_core::{
    Backend, Bootstrap, Call, CommError, CommResult, Composed, DeviceBuffer, ErrorKind, Rank,
    ReduceOp, Reduction, WorldSize, through_host, warn,
};

use crate::card::{Card, card_for};
use crate::communicator::{ABORT_LIMIT, Communicator};
use crate::staged::{MAX_RANKS, Staged};
use crate::step::Arithmetic;
use crate::turns::Turn;
use crate::watch::Watch;
use crate::{CudaBuffer, environment};

/// Opens the NCCL backend of one group, on the card that [`card_for`] gives this rank.
pub fn open(group: Arc<dyn Bootstrap>) -> CommResult<Box<dyn Backend>> {
    let (rank, size) = (group.rank(), group.world_size());
    if size > MAX_RANKS {
        let message = format!("a group on NCCL has at most {MAX_RANKS} ranks, not {size}");
        return Err(CommError::new(ErrorKind::Limit, message));
    }
    environment::prepare(&*group)?;
    let seat = Seat::new(&*group)?;
    let (mut call, aborted) = (Call::default(), Arc::<OnceLock<_>>::default());
    call.timeout = Some(group.connect_timeout());
    let watch = Watch { aborted: &aborted, timeout: call.timeout };

    let mut address = if rank == 0 { Communicator::listen(seat.card)? } else { [0; _] };
    seat.native.broadcast(&call, &mut address, 0)?;
    let turn = seat.take_turn(&call, watch)?;
    let communicator =
        Communicator::connect(seat.card, address, (rank, size), watch, || group.check()).map_err(
            |error| match error.kind() {
                ErrorKind::Backend => error.context(format_args!("on card {}", seat.card.index)),
                _ => error,
            },
        )?;
    drop(turn);

    let staged = Staged { rank, size, communicator: Arc::new(communicator.into()), aborted };
    let on_host = Composed::new(staged.clone(), rank, size);
    Ok(Box::new(NcclBackend { seat, staged, on_host }))
}

/// Runs each call while the group has the [turn](crate::turns) on its cards.
struct NcclBackend {
    seat: Seat,
    staged: Staged,
    on_host: Composed<Staged>,
}

/// A group's place on this rank's card.
struct Seat {
    card: &'static Card,
    /// The same on all members, and different for each group.
    id: u64,
    native: Arc<dyn Backend>,
}

impl Seat {
    fn new(group: &dyn Bootstrap) -> CommResult<Self> {
        let card = Card::open(card_for(group.local_rank())?)?;
        let id = bytemuck::pod_read_unaligned(&group.secret("turns")[..8]);
        let native = group.native().ok_or_else(|| {
            CommError::new(ErrorKind::InvalidCall, "NCCL can only be opened as a group's backend")
        })?;
        Ok(Self { card, id, native })
    }

    fn take_turn(&self, call: &Call, watch: Watch) -> CommResult<Turn<'static>> {
        self.card.turns.take(self.id, watch, |numbers| self.greatest(call, numbers))
    }

    /// The greatest of each number over all members.
    fn greatest<const N: usize>(&self, call: &Call, mut numbers: [u64; N]) -> CommResult<[u64; N]> {
        let greatest = Reduction::new(DType::U64, ReduceOp::Max)?;
        self.native.all_reduce(call, bytemuck::cast_slice_mut(&mut numbers), greatest)?;
        Ok(numbers)
    }
}

impl NcclBackend {
    fn in_turn(&self, call: &Call, work: impl FnOnce() -> CommResult<()>) -> CommResult<()> {
        let _turn = self.seat.take_turn(call, self.staged.watch(call))?;
        work()
    }

    /// Reduces `buffer` where it is, if NCCL can do that on every rank.
    fn reduce_on_card(
        &self,
        call: &Call,
        buffer: &mut dyn DeviceBuffer,
        op: ReduceOp,
    ) -> Option<CommResult<()>> {
        let dtype = Some(buffer.dtype()).filter(|_| buffer.byte_len() > 0)?;
        // As on the native backend, where a sum of f16 is kept from overflowing.
        let wide = if dtype == DType::F16 { DType::F32 } else { dtype };
        let (arithmetic, mean_in) = match op {
            ReduceOp::Mean if dtype.is_float() => {
                (Arithmetic::new(wide, ReduceOp::Sum)?, Some(wide))
            }
            _ => (Arithmetic::new(dtype, op)?, None),
        };
        let buffer = (buffer as &mut dyn Any).downcast_mut::<CudaBuffer>();
        let buffer = buffer.filter(|buffer| self.reaches(buffer));
        let buffer = buffer.and_then(|buffer| buffer.wait(call.timeout).is_ok().then_some(buffer));
        // A rank that stages its buffer makes a launch for each piece, and so must all.
        let buffer = match self.seat.greatest(call, [u64::from(buffer.is_none())]) {
            Ok([any_is_staged]) => buffer.filter(|_| any_is_staged == 0)?,
            Err(error) => return Some(Err(error)),
        };
        let watch = self.staged.watch(call);
        Some(self.in_turn(call, || {
            self.staged.communicator.lock().all_reduce(buffer, arithmetic, mean_in, watch)
        }))
    }

    fn reaches(&self, buffer: &CudaBuffer) -> bool {
        static WARNING: Once = Once::new();
        let own = self.seat.card.index;
        let Some(other) = buffer.card().filter(|card| *card != own) else { return true };
        WARNING.call_once(|| {
            warn(format_args!(
                "a buffer on card {other} goes through the host, since this rank's NCCL is on \
                 card {own}; use that card, or narrow CUDA_VISIBLE_DEVICES"
            ));
        });
        false
    }
}

impl Backend for NcclBackend {
    fn rank(&self) -> Rank {
        self.staged.rank
    }

    fn world_size(&self) -> WorldSize {
        self.staged.size
    }

    fn abort(&self, cause: &CommError) {
        self.on_host.abort(cause);
    }

    fn all_reduce(&self, call: &Call, data: &mut [u8], reduction: Reduction) -> CommResult<()> {
        self.in_turn(call, || self.on_host.all_reduce(call, data, reduction))
    }

    fn all_to_all(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> CommResult<()> {
        self.in_turn(call, || self.on_host.all_to_all(call, inputs, outputs))
    }

    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> CommResult<()> {
        self.in_turn(call, || self.on_host.broadcast(call, data, root))
    }

    fn all_gather(&self, call: &Call, input: &[u8], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        self.in_turn(call, || self.on_host.all_gather(call, input, outputs))
    }

    fn reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
        root: Rank,
    ) -> CommResult<()> {
        self.in_turn(call, || self.on_host.reduce(call, data, reduction, root))
    }

    fn reduce_scatter(
        &self,
        call: &Call,
        inputs: &[&[u8]],
        output: &mut [u8],
        reduction: Reduction,
    ) -> CommResult<()> {
        self.in_turn(call, || self.on_host.reduce_scatter(call, inputs, output, reduction))
    }

    fn all_reduce_device(
        &self,
        call: &Call,
        buffer: &mut dyn DeviceBuffer,
        reduction: Reduction,
    ) -> CommResult<()> {
        self.reduce_on_card(call, buffer, reduction.op()).unwrap_or_else(|| {
            through_host(call, buffer, |piece| self.all_reduce(call, piece, reduction))
        })
    }

    fn average_device(&self, call: &Call, buffer: &mut dyn DeviceBuffer) -> Option<CommResult<()>> {
        self.reduce_on_card(call, buffer, ReduceOp::Mean)
    }
}

impl Drop for NcclBackend {
    fn drop(&mut self) {
        // An abort should not meet another group's call, but must not wait for ever for one either.
        let watch = Watch { aborted: &OnceLock::new(), timeout: Some(ABORT_LIMIT) };
        let _turn = self.seat.card.turns.take_here(self.seat.id, watch);
        self.staged.communicator.lock().abort();
    }
}
