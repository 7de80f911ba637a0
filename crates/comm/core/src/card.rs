//! The seam between collectives and cards that run their work on streams, as CUDA's do.
//!
//! A framework lends its tensors as [`CardBuffer`]s through a [`CardStream`], and a [`CardBackend`]
//! queues [`Work`] on them. Neither waits for the card: each buffer carries the [`Event`] after which
//! its contents are there. The group puts the two in order, so neither needs to know the other.

use std::any::Any;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use burn_std::DType;
use burnring_ir::TensorError;

use crate::{AnyTensor, Call, CommError, CommResult, Rank, ReduceOp};

/// One of this process's cards. It prints as `CUDA card 0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CardId {
    /// Whose addresses and events it has, such as `CUDA`.
    pub api: &'static str,
    /// Its place among the cards that this process sees.
    pub index: usize,
}

impl fmt::Display for CardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} card {}", self.api, self.index)
    }
}

/// A place in a stream's queue. Dropping it must not call the driver.
pub trait Event: Any + Send + Sync {
    /// Asks the driver whether the work before it is done. An error is a fault of the card.
    fn is_reached(&self) -> CommResult<bool>;
}

/// A stretch of a card's memory. It stays allocated for as long as any clone or part of it lives.
#[derive(Clone)]
pub struct CardBuffer {
    card: CardId,
    addresses: Range<u64>,
    ready: Option<Arc<dyn Event>>,
    owner: Option<Arc<dyn Any + Send + Sync>>,
    is_writable: bool,
}

impl CardBuffer {
    /// Describes memory that may be read once `ready` is reached.
    ///
    /// Dropping `owner` must not call the driver, since a watchdog may be the last to hold it.
    ///
    /// # Safety
    ///
    /// `addresses` are on `card`, and stay allocated for as long as `owner` lives. No work after
    /// `ready` writes to them meanwhile, unless it waits for the collective that has the buffer.
    #[allow(unsafe_code)]
    pub unsafe fn new(
        card: CardId,
        addresses: Range<u64>,
        ready: Arc<dyn Event>,
        owner: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self { card, addresses, ready: Some(ready), owner: Some(owner), is_writable: false }
    }

    /// A buffer of no bytes.
    pub fn empty(card: CardId) -> Self {
        Self { card, addresses: 0..0, ready: None, owner: None, is_writable: true }
    }

    /// Says whether no tensor is left on this memory, so that a result may overwrite it.
    #[must_use]
    pub fn writable(self, is_writable: bool) -> Self {
        Self { is_writable, ..self }
    }

    /// The same memory, with the contents that it has after `event`.
    #[must_use]
    pub fn after(self, event: Arc<dyn Event>) -> Self {
        Self { ready: Some(event), ..self }
    }

    /// The bytes at `offsets`.
    ///
    /// # Panics
    ///
    /// If they end beyond the buffer.
    #[must_use]
    pub fn part(&self, offsets: Range<usize>) -> Self {
        assert!(offsets.start <= offsets.end && offsets.end <= self.byte_len(), "no such part");
        let [start, end] = [offsets.start, offsets.end].map(|at| self.address() + at as u64);
        Self { addresses: start..end, ..self.clone() }
    }

    /// The card that it is on.
    pub fn card(&self) -> CardId {
        self.card
    }

    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.addresses.start
    }

    /// Its size in bytes.
    pub fn byte_len(&self) -> usize {
        (self.addresses.end - self.addresses.start) as usize
    }

    /// What a stream must wait for before it touches the memory.
    pub fn ready(&self) -> Option<&Arc<dyn Event>> {
        self.ready.as_ref()
    }

    /// What keeps the memory allocated, if that is a `T`.
    pub fn owner<T: Any>(&self) -> Option<&T> {
        self.owner.as_ref()?.downcast_ref()
    }

    /// Whether a result may overwrite it.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }
}

impl fmt::Debug for CardBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:#x} on {}", self.byte_len(), self.address(), self.card)
    }
}

/// The stream on which a framework computes, with its allocator. No method waits for the card, and
/// none is given a tensor or a length of no bytes. For Burn, a tensor is a `DispatchTensor`.
///
/// [`DeviceMemory::stream`](crate::DeviceMemory::stream) hands it out. A tensor type of your own
/// reaches its stream through the last four methods of `Payload`, and a packed `DeviceBuffer`
/// through `on_card` and `order_after`.
pub trait CardStream: Send + Sync {
    /// The card that it is on.
    fn card(&self) -> CardId;

    /// Queues what computes `tensor`, and lends its memory with no gaps between the elements.
    fn borrow(&self, tensor: AnyTensor) -> Result<CardBuffer, TensorError>;

    /// Gives memory for a result. Its event comes after the work of the memory's last tenant.
    fn allocate(&self, byte_len: usize) -> Result<CardBuffer, TensorError>;

    /// Makes this stream wait for `buffer`, and makes a tensor of it. The buffer came from this
    /// stream, or is a part of one that did.
    fn restore(
        &self,
        buffer: CardBuffer,
        dtype: DType,
        shape: &[usize],
    ) -> Result<AnyTensor, TensorError>;
}

/// A library of collectives that works on one card, for one group, on a stream of its own.
///
/// The group has checked that all ranks queue the same work, and that groups which share a card
/// queue theirs in one order. Any error ends the group, on all ranks.
///
/// A watchdog calls [`finished`](Self::finished), [`check`](Self::check) and [`abort`](Self::abort)
/// while other threads may be stuck in the driver. So those three must not block, and must not call
/// the driver.
///
/// Unlike a [`Backend`](crate::Backend), it is asked for means, and divides them itself. It is
/// opened in a group's first call on a card, and again for each direction in which a pair of ranks
/// sends long messages. Such a message is a [`Work::Broadcast`] between the two.
pub trait CardBackend: Send + Sync {
    /// The library and its version, such as `NCCL 2.30.7`.
    fn name(&self) -> String;

    /// Whether it takes `op` of `dtype` as the native backend does, but for the order of additions.
    /// Other reductions go through the host. All ranks must answer alike.
    fn reduces(&self, dtype: DType, op: ReduceOp) -> bool;

    /// Makes its stream wait for `event`, which is of this card.
    fn wait_event(&self, event: &dyn Event) -> CommResult<()>;

    /// Puts `work` on its stream. The group holds the buffers until that is finished.
    ///
    /// Work that is aborted must fill its outputs with bytes of `0xff`, a NaN in every float, since
    /// the program has them as tensors already.
    fn enqueue(&self, call: &Call, work: &Work) -> CommResult<()>;

    /// Marks the end of what its stream has now.
    fn record(&self) -> CommResult<Arc<dyn Event>>;

    /// How many of those marks the stream has passed, or `u64::MAX` once an abort has stopped it.
    fn finished(&self) -> u64;

    /// Fails if the library has met an error in the background.
    fn check(&self) -> CommResult<()>;

    /// Starts to stop the work on its stream, and makes an `enqueue` that is under way fail.
    fn abort(&self, cause: &CommError);
}

/// One collective on a card. Its output is its input, or lies apart from it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum Work {
    /// `output` gets the reduction of every rank's `input`, on `root` or else on all ranks. Where it
    /// gets nothing it is empty.
    Reduce { input: CardBuffer, output: CardBuffer, dtype: DType, op: ReduceOp, root: Option<Rank> },
    /// `input` has an equal block for each rank, and `output` gets the reduction of this rank's.
    ReduceScatter { input: CardBuffer, output: CardBuffer, dtype: DType, op: ReduceOp },
    /// `data` is read on `root`, and written on the others.
    Broadcast { data: CardBuffer, root: Rank },
    /// `output` gets every rank's `input`, end to end. All have one length.
    AllGather { input: CardBuffer, output: CardBuffer },
    /// `inputs[r]` goes to rank `r`, and `outputs[r]` comes from it. Any may be empty.
    AllToAll { inputs: Vec<CardBuffer>, outputs: Vec<CardBuffer> },
}

impl Work {
    /// The buffers that it reads on `rank`, and those that it writes.
    pub fn buffers(&self, rank: Rank) -> [&[CardBuffer]; 2] {
        use std::slice::from_ref;
        match self {
            Self::Reduce { input, output, .. }
            | Self::ReduceScatter { input, output, .. }
            | Self::AllGather { input, output } => [from_ref(input), from_ref(output)],
            Self::Broadcast { data, root } if *root == rank => [from_ref(data), &[]],
            Self::Broadcast { data, .. } => [&[], from_ref(data)],
            Self::AllToAll { inputs, outputs } => [inputs, outputs],
        }
    }
}
