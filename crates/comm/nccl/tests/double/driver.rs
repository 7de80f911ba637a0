//! The CUDA driver.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, mpsc};

use crate::{broken, note, rule, setting, wait_until};

const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const NO_DEVICE: c_int = 100;
const NOT_READY: c_int = 600;

thread_local!(static CONTEXTS: RefCell<Vec<usize>> = const { RefCell::new(Vec::new()) });

/// By address: the card, and the bytes.
static MEMORY: Mutex<BTreeMap<u64, (usize, Vec<u8>)>> = Mutex::new(BTreeMap::new());
/// The length of each pinned allocation.
static PINNED: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

pub(crate) fn current_card() -> usize {
    let context = CONTEXTS.with_borrow(|contexts| contexts.last().copied());
    context.unwrap_or_else(|| broken("a call needs a current context")) - 1
}

/// Lends `len` bytes of `card`'s memory.
pub(crate) fn with_memory<T>(
    card: usize,
    address: u64,
    len: usize,
    work: impl FnOnce(&mut [u8]) -> T,
) -> T {
    let mut memory = MEMORY.lock().unwrap();
    let found = memory.range_mut(..=address).next_back().filter(|(_, (owner, _))| *owner == card);
    let bytes = found.and_then(|(start, (_, all))| all.get_mut((address - start) as usize..));
    let bytes = bytes.and_then(|bytes| bytes.get_mut(..len));
    work(bytes.unwrap_or_else(|| broken(&format!("{address:#x}+{len} is not on card {card}"))))
}

pub(crate) struct Stream {
    pub(crate) card: usize,
    /// While NCCL has yet to put its kernel on the stream.
    pub(crate) awaits_launch: AtomicBool,
    /// The kernels of NCCL on it that have neither ended nor been aborted.
    pub(crate) kernels: AtomicUsize,
    is_destroyed: AtomicBool,
    unfinished: AtomicUsize,
    queue: Mutex<Option<mpsc::Sender<Work>>>,
}

type Work = Box<dyn FnOnce() + Send>;

impl Stream {
    pub(crate) fn push(&self, work: impl FnOnce() + Send + 'static) {
        self.unfinished.fetch_add(1, SeqCst);
        self.queue.lock().unwrap().as_ref().unwrap().send(Box::new(work)).unwrap();
    }

    pub(crate) fn used_for(&self, call: &str) -> &Self {
        rule!(!self.is_destroyed.load(SeqCst), "{call} on a stream that was destroyed");
        rule!(self.card == current_card(), "{call} on a stream of another card");
        rule!(!self.awaits_launch.load(SeqCst), "{call} before NCCL has finished its launch");
        self
    }

    fn is_idle(&self) -> bool {
        self.unfinished.load(SeqCst) == 0
    }
}

fn cards() -> c_int {
    setting("cards").map_or(16, |cards| cards.parse().unwrap())
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_: u32) -> c_int {
    if cards() == 0 { NO_DEVICE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: c_int, text: &mut *const c_char) -> c_int {
    *text = match code {
        OUT_OF_MEMORY => c"out of memory".as_ptr(),
        NO_DEVICE => c"no CUDA-capable device is detected".as_ptr(),
        _ => std::ptr::null(),
    };
    if text.is_null() { INVALID_VALUE } else { 0 }
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: &mut c_int) -> c_int {
    *count = cards();
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: &mut c_int, index: c_int) -> c_int {
    rule!((0..cards()).contains(&index), "there is no card {index}");
    *device = index;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, device: c_int) -> c_int {
    *context = device as usize + 1;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: usize) -> c_int {
    // Every call that needs the driver's lock comes after this one.
    let is_watchdog =
        std::fs::read("/proc/thread-self/comm").unwrap().starts_with(b"burnring-watchd");
    rule!(!is_watchdog, "the watchdog may wait for ever for the driver's lock");
    CONTEXTS.with_borrow_mut(|contexts| contexts.push(context));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: &mut usize) -> c_int {
    *context = CONTEXTS.with_borrow_mut(Vec::pop).unwrap_or_else(|| broken("a pop with no push"));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(made: &mut *const Stream, flags: u32, _: c_int) -> c_int {
    rule!(flags == 1, "a stream must not wait for the default one");
    let (sender, queue) = mpsc::channel::<Work>();
    let (awaits_launch, kernels, is_destroyed, unfinished) = Default::default();
    let (card, sender) = (current_card(), Mutex::new(Some(sender)));
    let stream = Stream { card, awaits_launch, kernels, is_destroyed, unfinished, queue: sender };
    // Never freed, so that a use after its end can be told.
    let stream = &*Box::leak(Box::new(stream));
    std::thread::spawn(move || {
        for work in queue {
            work();
            stream.unfinished.fetch_sub(1, SeqCst);
        }
    });
    *made = stream;
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: &Stream, event: &Event, _: u32) -> c_int {
    note("cuStreamWaitEvent");
    let place = event.lock().unwrap().clone();
    stream.used_for("cuStreamWaitEvent").push(move || wait_until(|| place.load(SeqCst)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32_v2(stream: &Stream, address: u64, value: u32, _: u32) -> c_int {
    note("cuStreamWriteValue");
    stream.used_for("cuStreamWriteValue").push(move || pinned_word(address).store(value, SeqCst));
    0
}

pub(crate) fn pinned_word(address: u64) -> &'static AtomicU32 {
    let (address, pinned) = (address as usize, PINNED.lock().unwrap());
    let is_pinned =
        pinned.range(..=address).next_back().is_some_and(|(start, len)| address + 4 <= start + len);
    rule!(is_pinned, "{address:#x} is not pinned");
    unsafe { AtomicU32::from_ptr(address as *mut u32) }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: &Stream) -> c_int {
    note("cuStreamSynchronize");
    let kernels = stream.used_for("cuStreamSynchronize").kernels.load(SeqCst);
    rule!(kernels == 0, "cuStreamSynchronize may never return while NCCL is at work");
    wait_until(|| stream.is_idle());
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: &Stream) -> c_int {
    note("cuStreamDestroy");
    stream.used_for("cuStreamDestroy").is_destroyed.store(true, SeqCst);
    stream.queue.lock().unwrap().take();
    0
}

/// Holds up `stream` until the setting `gate` is `open`, as a long kernel would.
#[unsafe(no_mangle)]
extern "C" fn double_hold(stream: &Stream) {
    stream.push(|| wait_until(|| setting("gate").as_deref() == Some("open")));
}

/// Whether the place where it was last recorded has been reached.
type Event = Mutex<Arc<AtomicBool>>;

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: &mut *mut Event, _: u32) -> c_int {
    current_card();
    *event = Box::into_raw(Box::new(Mutex::new(Arc::new(true.into()))));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: &Event, stream: Option<&Stream>) -> c_int {
    note("cuEventRecord");
    let place = Arc::new(AtomicBool::new(stream.is_none()));
    *event.lock().unwrap() = place.clone();
    stream.inspect(|it| it.used_for("cuEventRecord").push(move || place.store(true, SeqCst)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: &Event) -> c_int {
    current_card();
    if event.lock().unwrap().load(SeqCst) { 0 } else { NOT_READY }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: &mut u64, len: usize) -> c_int {
    static NEXT: AtomicU64 = AtomicU64::new(0x0dea << 48);
    note(format_args!("cuMemAlloc {len}"));
    if setting("fault").as_deref() == Some("no memory") {
        return OUT_OF_MEMORY;
    }
    *address = NEXT.fetch_add(1 << 32, SeqCst);
    MEMORY.lock().unwrap().insert(*address, (current_card(), vec![0xa5; len]));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> c_int {
    note("cuMemFree");
    let card = MEMORY.lock().unwrap().remove(&address).map(|(card, _)| card);
    rule!(card == Some(current_card()), "{address:#x} was not allocated on this card");
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: &mut *mut u8, len: usize) -> c_int {
    note(format_args!("cuMemAllocHost {len}"));
    current_card();
    *address = Box::into_raw(vec![0xa5_u8; len].into_boxed_slice()).cast();
    PINNED.lock().unwrap().insert(*address as usize, len);
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemFreeHost(address: *mut u8) -> c_int {
    note("cuMemFreeHost");
    let len = PINNED.lock().unwrap().remove(&(address as usize));
    let len = len.unwrap_or_else(|| broken("cuMemFreeHost of memory that is not pinned"));
    drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(address, len)));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: usize, len: usize, on: &Stream) -> c_int {
    note(format_args!("upload {len}"));
    let card = on.used_for("a copy").card;
    on.push(move || with_memory(card, to, len, |to| to.as_mut_ptr().copy_from(from as _, len)));
    0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: usize, from: u64, len: usize, on: &Stream) -> c_int {
    note(format_args!("download {len}"));
    let card = on.used_for("a copy").card;
    on.push(move || with_memory(card, from, len, |from| from.as_ptr().copy_to(to as _, len)));
    0
}

#[unsafe(no_mangle)]
extern "C" fn cuPointerGetAttribute(card: &mut c_int, attribute: c_int, address: u64) -> c_int {
    rule!(attribute == 9, "only CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL is known");
    match MEMORY.lock().unwrap().range(..=address).next_back() {
        Some((start, (owner, bytes))) if address - start < bytes.len() as u64 => {
            *card = *owner as c_int;
            0
        }
        _ => INVALID_VALUE,
    }
}
