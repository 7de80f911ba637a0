//! Process groups as their users meet them, on threads and on real processes.

mod card;
mod conformance;
mod data;
mod deadlocks;
mod device_buffers;
mod disagreement;
mod dropped;
#[cfg(target_os = "linux")]
mod encryption;
mod failures;
#[cfg(target_os = "linux")]
mod grow;
mod harness;
#[cfg(target_os = "linux")]
mod hosts;
mod messages;
mod outside;
#[cfg(target_os = "linux")]
mod partitions;
mod pending;
mod properties;
#[cfg(target_os = "linux")]
mod resumption;
#[cfg(target_os = "linux")]
mod shared_buffers;
#[cfg(unix)]
mod shrink;
mod start;
mod subgroups;
mod threads;

use burnring_testkit::Ranks;

const TRANSPORTS: &[&str] = if cfg!(target_os = "linux") { &["shm", "tcp"] } else { &["tcp"] };

fn over(transport: &'static str, count: usize) -> Ranks {
    Ranks::new(count).configure(move |_, settings| settings.transport(transport))
}
