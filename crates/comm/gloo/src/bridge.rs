//! The calls into C++ and back. Each that can throw returns a `Result`.
//!
//! Gloo's I/O thread reaches a slice only through a buffer object that the call makes. Its destructor
//! waits for that thread, so no slice is touched once a call has returned or thrown.

#![allow(unsafe_code, unreachable_pub)]

use burnring_core::{CommResult, Reduction, Store};

pub(crate) use ffi::{Incoming, Mesh, Outgoing, connect, version};

#[cxx::bridge(namespace = "burnring")]
mod ffi {
    struct Outgoing<'a> {
        peer: i32,
        bytes: &'a [u8],
    }

    struct Incoming<'a> {
        peer: i32,
        bytes: &'a mut [u8],
    }

    extern "Rust" {
        type Meeting;
        fn set(self: &Meeting, key: &str, value: &[u8]) -> Result<()>;
        fn get(self: &Meeting, key: &str) -> Result<Vec<u8>>;

        type Combiner;
        fn apply(self: &Combiner, into: &mut [u8], from: &[u8]);
    }

    unsafe extern "C++" {
        include!("burnring-gloo/src/bridge.h");

        /// A connection to each other rank of a group.
        type Mesh;

        /// Listens on `address`, and blocks until all ranks are connected.
        fn connect(
            rank: i32,
            size: i32,
            address: &str,
            meeting: Box<Meeting>,
            timeout_ms: u64,
        ) -> Result<UniquePtr<Mesh>>;

        /// Major, minor and patch, with two decimal digits for each.
        fn version() -> u32;

        /// Makes the call under way, and all later ones, throw. It does not block.
        fn abort(self: &Mesh) -> Result<()>;

        /// Ends the connections, which are of no use after an exception.
        fn close(self: &Mesh) -> Result<()>;

        fn barrier(self: &Mesh, timeout_ms: u64) -> Result<()>;

        fn broadcast(self: &Mesh, data: &mut [u8], root: i32, timeout_ms: u64) -> Result<()>;

        /// `width` is the size of an element.
        fn all_reduce(
            self: &Mesh,
            data: &mut [u8],
            width: usize,
            combiner: &Combiner,
            timeout_ms: u64,
        ) -> Result<()>;

        fn exchange(
            self: &Mesh,
            sends: &[Outgoing],
            receives: &mut [Incoming],
            timeout_ms: u64,
        ) -> Result<()>;
    }
}

// SAFETY: A Gloo context belongs to no thread.
unsafe impl Send for Mesh {}
// SAFETY: Gloo locks each connection and each buffer, and `abort` has a lock of its own.
unsafe impl Sync for Mesh {}

/// The store, as Gloo's rendezvous sees it.
pub(crate) struct Meeting(pub(crate) Store);

impl Meeting {
    fn set(&self, key: &str, value: &[u8]) -> CommResult<()> {
        self.0.set(key, value)
    }

    fn get(&self, key: &str) -> CommResult<Vec<u8>> {
        self.0.get(key)
    }
}

/// Gloo leaves the arithmetic to its caller, so every reduction gives the native backend's answers.
pub(crate) struct Combiner(pub(crate) Reduction);

impl Combiner {
    fn apply(&self, into: &mut [u8], from: &[u8]) {
        self.0.apply(into, from);
    }
}
