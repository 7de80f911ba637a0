//! The host memory that pieces pass through, by either route.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use burnring_core::{PIECE_LEN, warn};
use burnring_group::SharedBuffer;
use burnring_ir::TensorError;
use parking_lot::Mutex;
use wgpu::{BufferUsages, CommandEncoder, MapMode, SubmissionIndex};

use crate::queue::{Mapping, Queue};
use crate::vulkan::{Imported, Importer};

/// A device's slots. Two serve a collective of any length.
pub(crate) struct Staging {
    importer: Option<Importer>,
    why_staged: OnceLock<String>,
    idle: Mutex<Vec<Slot>>,
    host_bytes_copied: AtomicU64,
}

/// Room for one piece, in memory that the ranks of this host can read in place.
enum Slot {
    /// The GPU reaches that memory itself.
    Imported(Imported),
    /// wgpu maps a buffer either for reading or for writing, so the host copies in and out.
    Staged {
        memory: SharedBuffer<u8>,
        down: wgpu::Buffer,
        up: wgpu::Buffer,
        up_mapped: Option<Mapping>,
    },
}

/// A piece that is in a slot, or on its way there.
pub(crate) struct Piece {
    slot: Slot,
    len: usize,
    download: Option<(SubmissionIndex, Option<Mapping>)>,
}

impl Staging {
    /// Tries a first slot, if there is an `importer`, to learn whether the driver goes along.
    pub(crate) fn new(queue: &Queue, importer: Result<Importer, String>) -> Self {
        let first = importer.and_then(|importer| {
            let slot = round_trip(queue, import(queue, &importer)?)?;
            Ok((Slot::Imported(slot), importer))
        });
        let (idle, importer, why_staged) = match first {
            Ok((slot, importer)) => (vec![slot], Some(importer), OnceLock::new()),
            Err(why) => (Vec::new(), None, why.into()),
        };
        Self { importer, why_staged, idle: idle.into(), host_bytes_copied: 0.into() }
    }

    pub(crate) fn why_staged(&self) -> Option<&str> {
        self.why_staged.get().map(String::as_str)
    }

    pub(crate) fn host_bytes_copied(&self) -> u64 {
        self.host_bytes_copied.load(Ordering::Relaxed)
    }

    /// Starts a download of `len` bytes, which `record` copies to the buffer that it is given.
    pub(crate) fn download(
        &self,
        queue: &Queue,
        len: usize,
        record: impl FnOnce(&mut CommandEncoder, &wgpu::Buffer),
    ) -> Result<Piece, TensorError> {
        let slot = self.take_slot(queue)?;
        let download = queue.attempt(|| {
            Ok(match &slot {
                Slot::Imported(imported) => {
                    (queue.submit(|encoder| imported.fill(encoder, record)), None)
                }
                Slot::Staged { down, .. } => {
                    let submission = queue.submit(|encoder| record(encoder, down));
                    (submission, Some(Mapping::request(down.slice(..padded(len)), MapMode::Read)))
                }
            })
        })?;
        Ok(Piece { slot, len, download: Some(download) })
    }

    /// Waits for the download of `piece`, and gives its bytes.
    pub(crate) fn lend<'a>(
        &self,
        queue: &Queue,
        piece: &'a mut Piece,
        timeout: Option<Duration>,
    ) -> Result<&'a mut [u8], TensorError> {
        let Piece { slot, len, download } = piece;
        if let Some((submission, mapped)) = download {
            queue.attempt(|| {
                queue.wait(submission, timeout)?;
                if let Slot::Staged { memory, down, up_mapped, .. } = slot {
                    // The slot's last upload came before this download, so it is done too.
                    let mut mappings = mapped.take().into_iter().chain(up_mapped.take());
                    mappings.try_for_each(|mapping| mapping.wait(timeout))?;
                    let view = down.get_mapped_range(..padded(*len)).map_err(TensorError::new)?;
                    memory[..*len].copy_from_slice(self.counted(&view[..*len]));
                    drop(view);
                    down.unmap();
                }
                Ok(())
            })?;
            *download = None;
        }
        let bytes = match slot {
            #[allow(unsafe_code)]
            // SAFETY: the download is done, and so is all that came before it in the queue. Nothing
            // more is submitted for this slot until `upload` takes the piece, which ends the loan.
            Slot::Imported(imported) => unsafe { imported.bytes() },
            Slot::Staged { memory, .. } => memory,
        };
        Ok(&mut bytes[..*len])
    }

    /// Starts to upload a piece that was lent, which `record` copies from the buffer that it is given.
    pub(crate) fn upload(
        &self,
        queue: &Queue,
        Piece { mut slot, len, download }: Piece,
        record: impl FnOnce(&mut CommandEncoder, &wgpu::Buffer),
    ) -> Result<SubmissionIndex, TensorError> {
        if download.is_some() {
            return Err(TensorError::new("a piece must be lent before it is uploaded"));
        }
        let submission = queue.attempt(|| match &mut slot {
            Slot::Imported(imported) => {
                Ok(queue.submit(|encoder| record(encoder, imported.buffer())))
            }
            Slot::Staged { memory, up, up_mapped, .. } => {
                let mut view = up.get_mapped_range_mut(..).map_err(TensorError::new)?;
                view.slice(..len).copy_from_slice(self.counted(&memory[..len]));
                drop(view);
                up.unmap();
                let submission = queue.submit(|encoder| record(encoder, up));
                *up_mapped = Some(Mapping::request(up.slice(..), MapMode::Write));
                Ok(submission)
            }
        })?;
        // Its next download comes later in the queue, so the slot can be taken again at once.
        self.idle.lock().push(slot);
        Ok(submission)
    }

    fn take_slot(&self, queue: &Queue) -> Result<Slot, TensorError> {
        if let Some(slot) = self.idle.lock().pop() {
            return Ok(slot);
        }
        if let Some(importer) = self.importer.as_ref().filter(|_| self.why_staged().is_none()) {
            match import(queue, importer) {
                Ok(slot) => return Ok(Slot::Imported(slot)),
                Err(why) => {
                    queue.failure().map_or(Ok(()), Err)?;
                    warn(format_args!("copies of {} are staged from now on: {why}", queue.name));
                    self.why_staged.get_or_init(|| why);
                }
            }
        }
        queue.attempt(|| {
            Ok(Slot::Staged {
                memory: SharedBuffer::new(PIECE_LEN).map_err(TensorError::new)?,
                down: queue.buffer(PIECE_LEN, BufferUsages::MAP_READ),
                up: queue.buffer(PIECE_LEN, BufferUsages::MAP_WRITE),
                up_mapped: None,
            })
        })
    }

    fn counted<'a>(&self, bytes: &'a [u8]) -> &'a [u8] {
        self.host_bytes_copied.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        bytes
    }
}

fn import(queue: &Queue, importer: &Importer) -> Result<Imported, String> {
    let memory = SharedBuffer::new(PIECE_LEN).map_err(|error| error.to_string())?;
    let imported = queue.attempt(|| importer.import(memory).map_err(TensorError::new));
    imported.map_err(|error| format!("its driver refuses shared memory: {}", error.root_cause()))
}

/// Has the GPU swap the halves of a new slot, since a driver may accept memory and then not reach it.
#[allow(unsafe_code)]
fn round_trip(queue: &Queue, mut slot: Imported) -> Result<Imported, String> {
    const HALF: u64 = PIECE_LEN as u64 / 2;
    const TIMEOUT: Duration = Duration::from_secs(30);
    // Its period is prime, so neither the halves nor neighbouring pages are alike.
    let mut expected = Vec::from_iter(1..=251).repeat(PIECE_LEN.div_ceil(251));
    expected.truncate(PIECE_LEN);
    // SAFETY: the GPU has had no work on this slot.
    unsafe { slot.bytes() }.copy_from_slice(&expected);
    expected.rotate_left(HALF as usize);
    let swapped = queue.attempt(|| {
        let on_gpu = queue.buffer(PIECE_LEN, BufferUsages::COPY_SRC);
        let submission = queue.submit(|encoder| {
            encoder.copy_buffer_to_buffer(slot.buffer(), 0, &on_gpu, 0, 2 * HALF);
            slot.fill(encoder, |encoder, slot| {
                encoder.copy_buffer_to_buffer(&on_gpu, HALF, slot, 0, HALF);
                encoder.copy_buffer_to_buffer(&on_gpu, 0, slot, HALF, HALF);
            });
        });
        queue.wait(&submission, Some(TIMEOUT))
    });
    swapped.map_err(|error| format!("a copy of shared memory failed: {}", error.root_cause()))?;
    // SAFETY: the only submission is done.
    let is_right = *unsafe { slot.bytes() } == *expected;
    is_right.then_some(slot).ok_or_else(|| "a copy of shared memory gave wrong bytes".to_owned())
}

/// The length of a copy of `len` bytes, since a GPU copies whole words.
pub(crate) fn padded(len: usize) -> u64 {
    (len as u64).next_multiple_of(wgpu::COPY_BUFFER_ALIGNMENT)
}
