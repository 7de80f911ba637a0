//! The backend over [Gloo](https://github.com/pytorch/gloo), on its TCP transport.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.
//!
//! The ranks meet through the job's store. Each group has its own TCP connections and one thread,
//! and `shrink` connects the survivors anew. Gloo listens on any free ports of the job's address,
//! and each port takes its first caller. Gloo's exceptions become errors.
//!
//! Gloo's own collectives serve barriers, broadcasts and all-reduces, with burnring's kernels as
//! the reduction function. The rest is composed from Gloo's messages. Buffers may be longer than 4
//! GiB. Tagged messages use the native transports.
//!
//! In `cargo xtask bench-libraries` on 2 cores of an AMD EPYC, a call takes 0.2 to 1.5 ms longer
//! than a direct one. Short calls vary several-fold there, since Gloo's threads outnumber the
//! cores.

mod bridge;

use std::sync::Arc;
use std::time::Duration;

use burnring_core::{
    Backend, Bootstrap, Call, CommError, CommResult, Composed, ErrorKind, Library, Rank, Reduction,
    wait_for,
};

use bridge::{Combiner, Incoming, Meeting, Mesh, Outgoing};

/// Gloo's timeouts are for a whole message, so a bound on its length lets them stand for a lack of progress.
const MAX_LEN: usize = 256 << 20;

/// Stands for no timeout, which Gloo's collectives do not have.
const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// The version of the Gloo that this was built with.
pub fn version() -> CommResult<String> {
    let version = bridge::version();
    Ok(format!("{}.{}.{}", version / 10_000, version / 100 % 100, version % 100))
}

/// Connects the ranks of a group. Each listens where its job does, so on one host that is loopback.
pub fn open(group: Arc<dyn Bootstrap>) -> CommResult<Box<dyn Backend>> {
    let (rank, size, limit) = (group.rank(), group.world_size(), group.connect_timeout());
    let (address, meeting) = (group.local_address().to_string(), Box::new(Meeting(group.store())));
    let connect = move || {
        bridge::connect(rank as i32, size as i32, &address, meeting, millis(Some(limit)))
            .map_err(|exception| failure(&format!("connecting from {address}"), &exception))
    };
    let mesh = wait_for("connecting Gloo", limit, || group.check(), connect)?;
    Ok(Box::new(Composed::new(Gloo(mesh), rank, size)))
}

struct Gloo(cxx::UniquePtr<Mesh>);

impl Gloo {
    fn checked(&self, what: &str, outcome: Result<(), cxx::Exception>) -> CommResult<()> {
        outcome.map_err(|exception| {
            // Otherwise Gloo's thread spins on bytes that no buffer waits for.
            let _ = self.0.close();
            failure(what, &exception)
        })
    }
}

impl Library for Gloo {
    fn abort(&self, _cause: &CommError) {
        // It throws only if a lock is broken, and the call then ends at its timeout.
        let _ = self.0.abort();
    }

    fn max_len(&self) -> usize {
        MAX_LEN
    }

    fn exchange(&self, call: &Call, inputs: &[&[u8]], outputs: &mut [&mut [u8]]) -> CommResult<()> {
        let sends = (0..).zip(inputs).map(|(peer, bytes)| Outgoing { peer, bytes });
        let sends: Vec<_> = sends.filter(|send| !send.bytes.is_empty()).collect();
        let receives = (0..).zip(outputs).map(|(peer, bytes)| Incoming { peer, bytes });
        let mut receives: Vec<_> = receives.filter(|receive| !receive.bytes.is_empty()).collect();
        self.checked("an exchange", self.0.exchange(&sends, &mut receives, millis(call.timeout)))
    }

    fn barrier(&self, call: &Call) -> Option<CommResult<()>> {
        Some(self.checked("a barrier", self.0.barrier(millis(call.timeout))))
    }

    fn broadcast(&self, call: &Call, data: &mut [u8], root: Rank) -> Option<CommResult<()>> {
        Some(self.checked("a broadcast", self.0.broadcast(data, root as i32, millis(call.timeout))))
    }

    fn all_reduce(
        &self,
        call: &Call,
        data: &mut [u8],
        reduction: Reduction,
    ) -> Option<CommResult<()>> {
        let (width, timeout) = (reduction.dtype().size(), millis(call.timeout));
        let outcome = self.0.all_reduce(data, width, &Combiner(reduction), timeout);
        Some(self.checked("an all-reduce", outcome))
    }
}

fn millis(timeout: Option<Duration>) -> u64 {
    timeout.unwrap_or(TEN_YEARS).clamp(Duration::from_millis(1), TEN_YEARS).as_millis() as u64
}

fn failure(what: &str, exception: &cxx::Exception) -> CommError {
    let words: Vec<_> = exception.what().split_whitespace().collect();
    CommError::new(ErrorKind::Backend, format!("Gloo failed in {what}: {}", words.join(" ")))
}
