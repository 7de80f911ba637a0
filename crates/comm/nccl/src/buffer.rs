#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::Duration;

use burn_std::DType;
use burnring_core::{AnyTensor, CommError, CommResult, DeviceBuffer, ErrorKind, dtype_name};
use burnring_ir::TensorError;

use crate::card::{Card, Event, Stream};
use crate::watch::Watch;

/// Memory on a CUDA card that belongs to any framework, for `ProcessGroup::all_reduce_packed`.
///
/// NCCL reduces it where it is. Any other backend copies it through the host in pieces. When the call
/// has returned the card is done with it, so work on any stream may follow.
pub struct CudaBuffer {
    /// An empty buffer is on none.
    card: Option<&'static Card>,
    address: u64,
    byte_len: usize,
    dtype: DType,
    producer: Box<dyn Producer>,
    /// The pieces that are on the host, by their offsets.
    lent: Vec<(usize, Vec<u8>)>,
    spare: Vec<u8>,
}

/// What fills a [`CudaBuffer`] and keeps its memory alive.
#[doc(hidden)]
pub trait Producer: Send {
    /// Waits until the memory has its contents. It may be called again.
    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError>;

    /// See [`DeviceBuffer::unpack`].
    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError>;
}

impl CudaBuffer {
    /// Describes `len` elements of `dtype` at `address`, as they will be after the work that is now
    /// queued on `stream`. This does not wait for that work.
    ///
    /// `stream` is a `cudaStream_t` or `CUstream`, and null is the default stream. The buffer keeps
    /// `owner` alive, and [`unpack`](DeviceBuffer::unpack) gives it back.
    ///
    /// # Errors
    ///
    /// If there is no CUDA driver, or the elements are not aligned, or do not lie on one card.
    ///
    /// # Safety
    ///
    /// `stream` exists during this call. The memory stays allocated for as long as `owner` lives, and
    /// until then only the work that is already on `stream` touches it.
    pub unsafe fn new(
        address: u64,
        len: usize,
        dtype: DType,
        stream: *mut c_void,
        owner: impl Any + Send,
    ) -> CommResult<Self> {
        let card = card_of(address, len, dtype)?;
        // SAFETY: The caller vouches for the stream.
        let filled = card.map(|card| unsafe { Event::record(card, stream) }).transpose()?;
        let producer = Box::new(OnStream { filled, owner: Box::new(owner) });
        // SAFETY: The caller vouches for the memory.
        unsafe { Self::with_producer(address, len, dtype, producer) }
    }

    /// Like [`new`](Self::new), for a framework that keeps its streams to itself.
    ///
    /// # Safety
    ///
    /// The memory stays allocated for as long as `producer` lives, and nothing else touches it once
    /// the producer's `wait` has succeeded.
    #[doc(hidden)]
    pub unsafe fn with_producer(
        address: u64,
        len: usize,
        dtype: DType,
        producer: Box<dyn Producer>,
    ) -> CommResult<Self> {
        let (card, byte_len) = (card_of(address, len, dtype)?, len * dtype.size());
        Ok(Self { card, address, byte_len, dtype, producer, lent: Vec::new(), spare: Vec::new() })
    }

    pub(crate) fn card(&self) -> Option<usize> {
        self.card.map(|card| card.index)
    }

    pub(crate) fn region(&self) -> (u64, usize) {
        (self.address, self.byte_len)
    }

    /// Keeps the memory from being used again, since the card may never stop writing to it.
    pub(crate) fn never_release(&mut self) {
        let stand_in = Box::new(OnStream { filled: None, owner: Box::new(()) });
        let _ = ManuallyDrop::new(std::mem::replace(&mut self.producer, stand_in));
    }

    /// Lets `queue` start a copy of `piece`, given its address, and waits for that.
    fn copy(
        &self,
        piece: &Range<usize>,
        queue: impl FnOnce(&Stream, u64) -> CommResult<()>,
    ) -> Result<(), TensorError> {
        assert!(piece.end <= self.byte_len, "{piece:?} is not in {self:?}");
        let Some(card) = self.card else { return Ok(()) };
        let copied = card.copies().and_then(|stream| {
            queue(stream, self.address + piece.start as u64).and_then(|()| stream.wait())
        });
        copied.map_err(|error| failure(card, &error))
    }

    fn place_of(&self, piece: &Range<usize>) -> Option<usize> {
        self.lent.iter().position(|(start, bytes)| *piece == (*start..start + bytes.len()))
    }
}

impl DeviceBuffer for CudaBuffer {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn byte_len(&self) -> usize {
        self.byte_len
    }

    fn lend(
        &mut self,
        piece: Range<usize>,
        timeout: Option<Duration>,
    ) -> Result<&mut [u8], TensorError> {
        let place = self.place_of(&piece).unwrap_or(self.lent.len());
        if place == self.lent.len() {
            self.wait(timeout)?;
            let mut bytes = std::mem::take(&mut self.spare);
            bytes.resize(piece.len(), 0);
            // SAFETY: `copy` checks the piece, and waits.
            self.copy(&piece, |stream, from| unsafe { stream.download(from, &raw mut *bytes) })?;
            self.lent.push((piece.start, bytes));
        }
        Ok(&mut self.lent[place].1)
    }

    fn upload(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        let Some(place) = self.place_of(&piece) else { return Ok(()) };
        self.spare = self.lent.swap_remove(place).1;
        // SAFETY: `copy` checks the piece, and waits.
        self.copy(&piece, |stream, to| unsafe { stream.upload(&raw const *self.spare, to) })
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        self.producer.wait(timeout)
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        self.producer.unpack()
    }
}

impl fmt::Debug for CudaBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { address, byte_len, dtype, .. } = self;
        write!(f, "CudaBuffer({byte_len} bytes of {} at {address:#x})", dtype_name(*dtype))
    }
}

/// The card that has both ends of the elements, if there are any.
fn card_of(address: u64, len: usize, dtype: DType) -> CommResult<Option<&'static Card>> {
    let refuse = |why: &dyn fmt::Display| {
        let elements = format_args!("{len} of {} at {address:#x}", dtype_name(dtype));
        CommError::new(ErrorKind::InvalidCall, format!("no CUDA buffer of {elements}: {why}"))
    };
    if matches!(dtype, DType::QFloat(_)) {
        return Err(refuse(&"quantized values cannot be reduced"));
    }
    if len == 0 {
        return Ok(None);
    }
    if !address.is_multiple_of(dtype.size() as u64) {
        return Err(refuse(&"the address is not aligned for that dtype"));
    }
    let card = Card::holding(address)?.ok_or_else(|| refuse(&"that is not in CUDA memory"))?;
    let last = len.checked_mul(dtype.size()).and_then(|len| address.checked_add(len as u64 - 1));
    match last.map(Card::holding).transpose()?.flatten() {
        Some(other) if other.index == card.index => Ok(Some(card)),
        _ => Err(refuse(&"they end beyond the allocation")),
    }
}

fn failure(card: &Card, error: &CommError) -> TensorError {
    TensorError::new(error.to_string()).on_device(format_args!("CUDA card {}", card.index))
}

struct OnStream {
    filled: Option<Event>,
    owner: AnyTensor,
}

impl Producer for OnStream {
    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        let Some(event) = &self.filled else { return Ok(()) };
        let watch = Watch { aborted: &OnceLock::new(), timeout };
        let reached = watch.until("the work on the buffer's stream", || event.is_reached());
        reached.map_err(|error| failure(event.card, &error))
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        Ok(vec![self.owner])
    }
}
