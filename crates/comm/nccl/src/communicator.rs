//! One NCCL communicator that never blocks. Only one thread at a time is inside NCCL with it, and
//! never for long, so that it can be aborted safely.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;

use burnring_core::{CommError, CommResult, Rank, WorldSize};
use burnring_cuda::{Context, poll};
use cudarc::nccl::sys::{ncclComm_t, ncclUniqueId};
use parking_lot::Mutex;

use crate::bindings::{Config, Nccl};

/// What the members of a communicator find each other by.
pub(crate) type Address = [u8; size_of::<ncclUniqueId>()];

pub(crate) struct Communicator {
    nccl: &'static Nccl,
    context: &'static Context,
    /// Null before it connects, and once it is aborted.
    raw: Mutex<Raw>,
    /// Once this is set, no further call is made or waited for.
    pub(crate) ended: OnceLock<CommError>,
}

struct Raw(ncclComm_t);

// SAFETY: NCCL lets any thread use a communicator, one at a time.
unsafe impl Send for Raw {}

impl Communicator {
    pub(crate) fn new(context: &'static Context) -> CommResult<Self> {
        let (raw, ended) = (Raw(null_mut()).into(), OnceLock::new());
        Ok(Self { nccl: Nccl::get()?, context, raw, ended })
    }

    /// Makes NCCL listen for the members. One of them calls it.
    pub(crate) fn listen(&self) -> CommResult<Address> {
        let (_current, mut id) = (self.context.enter()?, ncclUniqueId { internal: [0; _] });
        // SAFETY: It only writes the id.
        self.nccl.check("ncclGetUniqueId", unsafe { (self.nccl.ncclGetUniqueId)(&mut id) })?;
        Ok(id.internal.map(|byte| byte.to_ne_bytes()[0]))
    }

    /// Starts to join the members at `address`, which is done once it [is ready](Self::is_ready).
    pub(crate) fn connect(&self, address: Address, rank: Rank, size: WorldSize) -> CommResult<()> {
        let (_current, mut raw) = (self.context.enter()?, self.raw.lock());
        let id = ncclUniqueId { internal: address.map(|byte| byte as _) };
        let mut config = Config::NON_BLOCKING;
        let (raw, config) = (&raw mut raw.0, (&raw mut config).cast());
        // SAFETY: NCCL has copied the id, and as much of the config as its size says, on return.
        let code =
            unsafe { (self.nccl.ncclCommInitRankConfig)(raw, size as _, id, rank as _, config) };
        self.nccl.check("ncclCommInitRankConfig", code).map(drop)
    }

    /// Makes the `call` of this `name`, and waits until its work is on the stream, or until `check`
    /// fails. Before that nothing else may be put there.
    pub(crate) fn launch(
        &self,
        name: &str,
        check: &dyn Fn() -> CommResult<()>,
        call: impl FnOnce(&Nccl, ncclComm_t) -> c_int,
    ) -> CommResult<()> {
        let (current, raw) = (self.context.enter()?, self.raw.lock());
        self.check_ended()?;
        let is_launched = self.nccl.check(name, call(self.nccl, raw.0))?;
        drop((raw, current));
        poll(name, None, || Ok(is_launched || check().and_then(|()| self.is_ready(name))?))
    }

    /// Whether NCCL has done what it was doing in the background. Fails with any error it has met.
    /// This calls no driver, and waits for no thread that is inside NCCL.
    pub(crate) fn is_ready(&self, attempt: &str) -> CommResult<bool> {
        let Some(raw) = self.raw.try_lock() else { return self.check_ended().map(|()| false) };
        self.check_ended()?;
        let mut state: c_int = 0;
        // SAFETY: The communicator lives until it has ended, and NCCL's enums are ints.
        let code = unsafe { (self.nccl.ncclCommGetAsyncError)(raw.0, (&raw mut state).cast()) };
        self.nccl.check(attempt, code)?;
        self.nccl.check(attempt, state)
    }

    pub(crate) fn check_ended(&self) -> CommResult<()> {
        self.ended.get().cloned().map_or(Ok(()), Err)
    }

    /// Stops its kernels and frees it. This waits for no other rank, but on a wedged card for ever.
    pub(crate) fn abort(&self) {
        assert!(self.ended.get().is_some(), "a communicator ends before it is aborted");
        let raw = std::mem::replace(&mut self.raw.lock().0, null_mut());
        // SAFETY: No other thread has the communicator any more. NCCL accepts null, and enters the
        // context itself, once it has told its kernels to stop.
        unsafe { (self.nccl.ncclCommAbort)(raw) };
    }
}
