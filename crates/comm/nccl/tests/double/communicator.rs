//! The life of a communicator that does not block, and the faults that can befall it.

use std::ffi::{CStr, c_char, c_int};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Mutex, MutexGuard, OnceLock, mpsc};

use crate::driver::{Stream, current_card};
use crate::mesh::Mesh;
use crate::{broken, note, rule, setting, wait_until};

const INVALID_ARGUMENT: c_int = 4;
const INVALID_USAGE: c_int = 5;
const REMOTE_ERROR: c_int = 6;
const IN_PROGRESS: c_int = 7;

static LAST_ERROR: Mutex<&CStr> = Mutex::new(c"");
/// For each start-up and kernel that is running: its card, and its communicator's id.
static AT_WORK: Mutex<Vec<(usize, &str)>> = Mutex::new(Vec::new());

/// Never freed, so that a use after its end can be told.
#[derive(Default)]
pub(crate) struct Communicator {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) card: usize,
    id: String,
    mesh: OnceLock<Mesh>,
    state: AtomicI32,
    aborted: AtomicBool,
    unfinished: AtomicUsize,
    /// Held by the thread that is inside a call.
    entrance: Mutex<()>,
}

impl Communicator {
    fn enter(&self, call: &str) -> MutexGuard<'_, ()> {
        rule!(!self.aborted.load(SeqCst), "{call} on a communicator that was aborted");
        let entrance = self.entrance.try_lock();
        entrance.unwrap_or_else(|_| broken(&format!("{call} while another thread is inside NCCL")))
    }

    /// Checks that a call may be made now, and gives the error that it is to be refused with.
    pub(crate) fn admit(&self, call: &str, stream: &Stream) -> Result<(), c_int> {
        let _entrance = self.enter(call);
        note(call);
        let state = self.state.load(SeqCst);
        rule!(state != IN_PROGRESS, "{call} while the last call is in progress");
        rule!(stream.used_for(call).card == self.card, "{call} on a stream of another card");
        match setting("fault").as_deref() {
            Some("refuse") => Err(fail(INVALID_ARGUMENT, c"the double refuses this call")),
            _ if state != 0 => Err(state),
            _ => Ok(()),
        }
    }

    /// Puts `kernel` on `stream`, later and from another thread.
    pub(crate) fn launch(
        &'static self,
        stream: &'static Stream,
        kernel: impl FnOnce(&Mesh) -> Option<()> + Send + 'static,
    ) -> c_int {
        self.begin();
        stream.awaits_launch.store(true, SeqCst);
        stream.kernels.fetch_add(1, SeqCst);
        std::thread::spawn(move || {
            self.suffer("launch");
            let (report, launched) = mpsc::channel::<()>();
            stream.push(move || {
                let _ = launched.recv();
                self.occupy_card();
                if self.suffer("kernel") {
                    kernel(self.mesh.get().unwrap());
                }
                stream.kernels.fetch_sub(1, SeqCst);
                self.end();
            });
            stream.awaits_launch.store(false, SeqCst);
            // An earlier kernel's error stays.
            let _ = self.state.compare_exchange(IN_PROGRESS, 0, SeqCst, SeqCst);
            drop(report);
        });
        IN_PROGRESS
    }

    fn occupy_card(&'static self) {
        let mut at_work = AT_WORK.lock().unwrap();
        let clashes = at_work.iter().any(|(card, id)| *card == self.card && *id != self.id);
        rule!(!clashes, "two communicators are at work on one card, which can deadlock");
        at_work.push((self.card, &self.id));
    }

    fn begin(&self) {
        self.unfinished.fetch_add(1, SeqCst);
        let _ = self.state.compare_exchange(0, IN_PROGRESS, SeqCst, SeqCst);
    }

    fn end(&self) {
        let mut at_work = AT_WORK.lock().unwrap();
        let place = at_work.iter().position(|work| *work == (self.card, &self.id));
        at_work.swap_remove(place.unwrap());
        self.unfinished.fetch_sub(1, SeqCst);
    }

    /// Brings about the fault, such as `stall in kernel`, that is set for `phase`. Returns whether the
    /// work can go on.
    fn suffer(&self, phase: &str) -> bool {
        unsafe extern "C" {
            safe fn raise(signal: c_int) -> c_int;
        }
        let fault = setting("fault").unwrap_or_default();
        let Some(fault) = fault.strip_suffix(&format!(" in {phase}")) else { return true };
        let report = || self.state.store(fail(REMOTE_ERROR, c"the cable was cut"), SeqCst);
        match fault {
            "stall" => {}
            "error" => report(),
            "error and exit" => {
                report();
                return false;
            }
            "wedge" => wait_until(|| false),
            "die" => _ = raise(9),
            "freeze" => _ = raise(19),
            _ => broken(&format!("there is no fault {fault:?}")),
        }
        wait_until(|| self.aborted.load(SeqCst));
        false
    }

    fn start(&'static self) -> Option<c_int> {
        self.suffer("start").then_some(())?;
        let mesh = Mesh::connect(&self.id, (self.rank, self.size), &self.aborted)?;
        let cards = self.mesh.get_or_init(|| mesh).gather("start", &[self.card as u8])?;
        let is_shared = (1..self.size).any(|rank| cards[..rank].contains(&cards[rank]));
        Some(match is_shared && setting("share cards").is_none() {
            true => fail(INVALID_USAGE, c"Multiple Ranks are using the same GPU/Partition."),
            false => 0,
        })
    }
}

fn fail(code: c_int, why: &'static CStr) -> c_int {
    *LAST_ERROR.lock().unwrap() = why;
    code
}

#[repr(C)]
struct Id([u8; 128]);

#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetVersion(version: &mut c_int) -> c_int {
    *version = setting("version").map_or(23007, |code| code.parse().unwrap());
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_: usize) -> *const c_char {
    LAST_ERROR.lock().unwrap().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetUniqueId(id: &mut Id) -> c_int {
    note("ncclGetUniqueId");
    id.0 = std::array::from_fn(|index| RandomState::new().hash_one(index) as u8);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    made: &mut *const Communicator,
    size: c_int,
    id: Id,
    rank: c_int,
    config: &Config,
) -> c_int {
    let (card, interface) = (current_card(), std::env::var("NCCL_SOCKET_IFNAME"));
    note(format_args!("ncclCommInitRankConfig {rank}/{size} on card {card} by {interface:?}"));
    let is_initialised = config.size >= size_of::<Config>() && config.magic == 0xcafe_beef;
    rule!(is_initialised && config.version >= 21400, "the config is not initialised");
    rule!(config.blocking == 0, "a communicator that blocks cannot be aborted safely");
    rule!((0..size).contains(&rank), "there is no rank {rank} among {size}");
    let digest = id.0.iter().fold(0_u128, |sum, byte| sum.wrapping_mul(257) ^ u128::from(*byte));
    let (id, rank, size) = (format!("nccl-double-{digest:x}"), rank as usize, size as usize);
    let communicator = Communicator { rank, size, card, id, ..Default::default() };
    let communicator = &*Box::leak(Box::new(communicator));
    communicator.begin();
    communicator.occupy_card();
    std::thread::spawn(move || {
        let state = communicator.start();
        communicator.end();
        state.inspect(|state| communicator.state.store(*state, SeqCst));
    });
    *made = communicator;
    IN_PROGRESS
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(communicator: &Communicator, state: &mut c_int) -> c_int {
    let _entrance = communicator.enter("ncclCommGetAsyncError");
    *state = communicator.state.load(SeqCst);
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(communicator: Option<&Communicator>) -> c_int {
    let Some(communicator) = communicator else { return 0 };
    let _entrance = communicator.enter("ncclCommAbort");
    note("ncclCommAbort");
    communicator.aborted.store(true, SeqCst);
    communicator.mesh.get().inspect(|mesh| mesh.close());
    wait_until(|| communicator.unfinished.load(SeqCst) == 0);
    0
}
