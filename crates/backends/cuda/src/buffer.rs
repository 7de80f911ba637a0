//! Packed tensors on a card, and their way through the host where no card backend takes them.

#![allow(unsafe_code)]

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use burn_std::DType;
use burnring_core::{
    AnyTensor, CardBuffer, CommError, CommResult, Counters, DeviceBuffer, ErrorKind, Event,
    PIECE_LEN, dtype_name,
};
use burnring_ir::TensorError;
use parking_lot::Mutex;

use crate::{Context, CudaEvent, Pinned, poll};

/// How long a buffer that is dropped waits for its last upload.
const UPLOAD_LIMIT: Duration = Duration::from_secs(10);

/// Memory on a CUDA card that belongs to any framework, for `ProcessGroup::all_reduce_packed`.
///
/// NCCL reduces it where it is. Any other backend copies it through the host in pieces. When the call
/// has returned the card is done with it, so work on any stream may follow.
///
/// For the other collectives, and for calls that do not wait for the card, implement `CardStream`
/// for the framework.
pub struct CudaBuffer {
    /// An empty buffer has none.
    memory: Option<Memory>,
    dtype: DType,
    unpack: Unpack,
    /// Whether `unpack` makes the framework's stream wait for the memory.
    is_ordered: bool,
}

type Unpack = Box<dyn FnOnce(Option<&CardBuffer>) -> Result<Vec<AnyTensor>, TensorError> + Send>;

struct Memory {
    context: &'static Context,
    buffer: CardBuffer,
    /// The pieces that are on the host or on their way there, each with the end of its download.
    out: Vec<(Range<usize>, Pinned, Arc<dyn Event>)>,
    has_uploaded: bool,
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
        let owner = Arc::new(Mutex::new(Some(Box::new(owner) as AnyTensor)));
        // SAFETY: The caller vouches for the stream and for the memory.
        let describe = |context: &'static Context| unsafe {
            let (ready, end) =
                (CudaEvent::record(context, stream.cast())?, address + (len * dtype.size()) as u64);
            Ok((context, CardBuffer::new(context.card(), address..end, ready, owner.clone())))
        };
        let memory: CommResult<_> = card_of(address, len, dtype)?.map(describe).transpose();
        let unpack = move |_: Option<&CardBuffer>| Ok(Vec::from_iter(owner.lock().take()));
        Ok(Self { is_ordered: false, ..Self::ordered(memory?, dtype, Box::new(unpack)) })
    }

    /// For memory that no tensor is left on, and an `unpack` that makes its framework wait on the card.
    pub(crate) fn ordered(
        memory: Option<(&'static Context, CardBuffer)>,
        dtype: DType,
        unpack: Unpack,
    ) -> Self {
        let memory = memory.map(|(context, buffer)| Memory {
            context,
            buffer: buffer.writable(true),
            out: Vec::new(),
            has_uploaded: false,
        });
        Self { memory, dtype, unpack, is_ordered: true }
    }

    fn with_memory<'a, T: Default>(
        &'a mut self,
        work: impl FnOnce(&'a mut Memory) -> CommResult<T>,
    ) -> Result<T, TensorError> {
        let Some(memory) = &mut self.memory else { return Ok(T::default()) };
        let card = memory.buffer.card();
        work(memory).map_err(|error| TensorError::new(error).on_device(card))
    }
}

impl Memory {
    fn download(&mut self, piece: Range<usize>) -> CommResult<()> {
        let (stream, spare) = (self.context.copies()?, self.context.spare_pieces().lock().pop());
        let host = spare.map_or_else(|| Pinned::new(self.context, PIECE_LEN), Ok)?;
        self.buffer.ready().map_or(Ok(()), |ready| stream.wait_event(&**ready))?;
        // SAFETY: Both sides have the piece. Pinned pieces are never freed while they are in use, and the
        // host touches one only between its download and its upload, which are all on one stream.
        unsafe {
            stream.download(self.buffer.part(piece.clone()).address(), host.prefix(piece.len()))
        }?;
        Counters::count_copy(piece.len());
        self.out.push((piece, host, stream.record()?));
        Ok(())
    }

    fn lend(&mut self, piece: Range<usize>, timeout: Option<Duration>) -> CommResult<&mut [u8]> {
        let (_, host, downloaded) = &self.out[self.place_of(&piece)?];
        await_event(&**downloaded, "a copy from the card", timeout)?;
        // SAFETY: The download is done, and the upload needs `self`.
        Ok(unsafe { &mut *host.prefix(piece.len()) })
    }

    fn upload(&mut self, piece: Range<usize>) -> CommResult<()> {
        let (stream, (_, host, _)) =
            (self.context.copies()?, self.out.swap_remove(self.place_of(&piece)?));
        // SAFETY: As for a download. The memory on the card is held until the upload is done.
        unsafe {
            stream.upload(host.prefix(piece.len()), self.buffer.part(piece.clone()).address())
        }?;
        Counters::count_copy(piece.len());
        self.context.spare_pieces().lock().push(host);
        (self.buffer, self.has_uploaded) = (self.buffer.clone().after(stream.record()?), true);
        Ok(())
    }

    fn wait(&self, timeout: Option<Duration>) -> CommResult<()> {
        let wait = |ready: &Arc<dyn Event>| {
            await_event(&**ready, "the work on the buffer's stream", timeout)
        };
        self.buffer.ready().map_or(Ok(()), wait)
    }

    fn place_of(&self, piece: &Range<usize>) -> CommResult<usize> {
        self.out.iter().position(|(range, ..)| range == piece).ok_or_else(|| {
            CommError::new(ErrorKind::InvalidCall, format!("bytes {piece:?} were not downloaded"))
        })
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.context.spare_pieces().lock().extend(self.out.drain(..).map(|(_, host, _)| host));
        if self.has_uploaded && self.wait(Some(UPLOAD_LIMIT)).is_err() {
            // The card may yet write to it.
            std::mem::forget(self.buffer.clone());
        }
    }
}

fn await_event(event: &dyn Event, awaited: &str, timeout: Option<Duration>) -> CommResult<()> {
    if !event.is_reached()? {
        Counters::count_blocking_read();
    }
    poll(awaited, timeout, || event.is_reached())
}

impl DeviceBuffer for CudaBuffer {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn byte_len(&self) -> usize {
        self.memory.as_ref().map_or(0, |memory| memory.buffer.byte_len())
    }

    fn download(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.with_memory(|memory| memory.download(piece))
    }

    fn lend(
        &mut self,
        piece: Range<usize>,
        timeout: Option<Duration>,
    ) -> Result<&mut [u8], TensorError> {
        self.with_memory(|memory| memory.lend(piece, timeout))
    }

    fn upload(&mut self, piece: Range<usize>) -> Result<(), TensorError> {
        self.with_memory(|memory| memory.upload(piece))
    }

    fn wait(&mut self, timeout: Option<Duration>) -> Result<(), TensorError> {
        self.with_memory(|memory| memory.wait(timeout))
    }

    fn on_card(&self) -> Option<CardBuffer> {
        self.memory.as_ref().map(|memory| memory.buffer.clone())
    }

    fn order_after(&mut self, done: Arc<dyn Event>) -> bool {
        if let Some(memory) = &mut self.memory {
            memory.buffer = memory.buffer.clone().after(done);
        }
        self.is_ordered
    }

    fn unpack(self: Box<Self>) -> Result<Vec<AnyTensor>, TensorError> {
        (self.unpack)(self.memory.as_ref().map(|memory| &memory.buffer))
    }
}

impl fmt::Debug for CudaBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaBuffer({}, {:?})", dtype_name(self.dtype), self.on_card())
    }
}

/// The card that has both ends of the elements, if there are any.
fn card_of(address: u64, len: usize, dtype: DType) -> CommResult<Option<&'static Context>> {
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
    let card = Context::holding(address)?.ok_or_else(|| refuse(&"that is not in CUDA memory"))?;
    let last = len.checked_mul(dtype.size()).and_then(|len| address.checked_add(len as u64 - 1));
    match last.map(Context::holding).transpose()?.flatten() {
        Some(other) if other.card() == card.card() => Ok(Some(card)),
        _ => Err(refuse(&"they end beyond the allocation")),
    }
}
