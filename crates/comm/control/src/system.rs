//! What the operating system knows of this process and its host.

use burnring_core::{CommError, CommResult, WorldSize};
use burnring_tcp::{JobId, Key};

use crate::errors::startup;

/// The same text in two processes means that they share a kernel and a network namespace.
pub(crate) fn host_identity() -> String {
    #[cfg(target_os = "linux")]
    if let Ok(namespace) = std::fs::read_link("/proc/thread-self/ns/net") {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
        return format!("{} {}", boot.unwrap_or_else(|_| host_name()).trim(), namespace.display());
    }
    let addresses = burnring_tcp::interfaces().unwrap_or_default();
    format!("{} {:?}", host_name(), addresses.first().map(|interface| interface.address))
}

pub(crate) fn host_name() -> String {
    gethostname::gethostname().to_string_lossy().into_owned()
}

/// A process that this one descends from.
pub(crate) struct Ancestor {
    /// 1 for the parent.
    pub(crate) generation: usize,
    pub(crate) pid: Option<u32>,
}

/// The nearest ancestor that was not itself started with this process's values of `variables`.
#[cfg(target_os = "linux")]
pub(crate) fn ancestor_that_set(variables: &[&str]) -> Ancestor {
    let entry = |name: &&str| {
        Some([name.as_bytes(), b"=", std::env::var_os(name)?.as_encoded_bytes()].concat())
    };
    let entries: Vec<_> = variables.iter().filter_map(entry).collect();
    let parent_if_inherited = |pid: u32| {
        let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
        let has = |entry: &Vec<u8>| environment.split(|byte| *byte == 0).any(|it| it == entry);
        entries.iter().all(has).then_some(())?;
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    let parent = std::os::unix::process::parent_id();
    let line: Vec<_> =
        std::iter::successors(Some(parent), |pid| parent_if_inherited(*pid)).collect();
    Ancestor { generation: line.len(), pid: line.last().copied() }
}

/// Other systems do not show a process's environment, so the parent is the best guess.
#[cfg(not(target_os = "linux"))]
pub(crate) fn ancestor_that_set(_variables: &[&str]) -> Ancestor {
    #[cfg(unix)]
    return Ancestor { generation: 1, pid: Some(std::os::unix::process::parent_id()) };
    #[cfg(not(unix))]
    return Ancestor { generation: 1, pid: None };
}

/// Raises the soft limit on open files if a job of this size could reach it.
#[cfg(unix)]
pub fn reserve_descriptors(world_size: WorldSize) -> CommResult<()> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    // A control and a data connection to each peer, and some to spare for the program.
    let needed = 2 * world_size as u64 + 32;
    // Also the rendezvous, strangers' handshakes and other transports.
    let wanted = 4 * world_size as u64 + 512;
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let Some(current) = current.filter(|current| *current < wanted) else { return Ok(()) };
    let raised = wanted.min(maximum.unwrap_or(wanted));
    let outcome = setrlimit(Resource::Nofile, Rlimit { current: Some(raised), maximum });
    match outcome.map_or(current, |()| raised) {
        limit if limit < needed => Err(CommError::new(
            burnring_core::ErrorKind::Limit,
            format!(
                "a job of {world_size} ranks needs {needed} open files in each, but the limit is \
                 {limit}; raise it with `ulimit -n {wanted}`"
            ),
        )),
        _ => Ok(()),
    }
}

/// Other systems have no such limit.
#[cfg(not(unix))]
pub fn reserve_descriptors(_world_size: WorldSize) -> CommResult<()> {
    Ok(())
}

pub(crate) fn random_job_id() -> CommResult<JobId> {
    let mut id = JobId::default();
    getrandom::fill(&mut id).map_err(no_randomness)?;
    Ok(id)
}

pub(crate) fn random_key() -> CommResult<Key> {
    Key::random().map_err(no_randomness)
}

fn no_randomness(cause: impl std::fmt::Display) -> CommError {
    startup(format!("cannot draw random bytes: {cause}"))
}
