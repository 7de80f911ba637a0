//! The decisions about failures, with no socket, thread or clock in them. A group feeds them from
//! the control connections, and the test kit from a simulated network.
//!
//! The simulator runs a job of 2 to 7 ranks for each seed, under one to four faults: a crash, an
//! exit, a freeze, a delay, a partition, a cut link or reset connections. A run fails if a rank
//! hangs, a result is wrong, an error blames a healthy rank, a group has two successors, a
//! connected quorum does not go on, or one cut link costs both its ends. It does not cover sockets,
//! threads, resumed connections, the checking of calls, messages or joining.
//!
//! `cargo test -p burnring-testkit --lib simulator` runs 500 seeds and seven deliberate flaws.
//! `BURNRING_TEST_SEEDS=100000` runs more, and `BURNRING_TEST_SEEDS=4711..4712` replays one.

mod agreement;
mod cuts;
pub(crate) mod deadlock;
mod judgement;
mod roster;

pub(crate) use agreement::is_quorum;
pub use agreement::{Agreement, Ballot, Report, Step};
pub use burnring_control::{Departure, Liveness};
pub(crate) use judgement::LAST_WORDS;
pub use judgement::{Failure, Verdict, Watch, Witness, before_start, link_failure, on_shrink};
pub use roster::Roster;
