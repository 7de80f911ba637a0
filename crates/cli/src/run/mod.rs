//! `burnring run`: starts the ranks of this host and sees them all end.
//!
//! [`Options`] are settled into a [`Job`], which only describes processes. The launcher then splits
//! in two (`guard`), and its second half starts the ranks and decides when they end (`supervisor`).
#![cfg_attr(not(unix), expect(dead_code, reason = "the options are only parsed, and then refused"))]

mod cores;
mod invitation;
mod job;
mod meeting;
mod options;
pub(crate) mod token;

#[cfg(unix)]
mod guard;
#[cfg(unix)]
mod logs;
#[cfg(unix)]
mod outcome;
#[cfg(unix)]
mod output;
#[cfg(unix)]
mod pid_file;
#[cfg(unix)]
mod processes;
#[cfg(unix)]
mod report;
#[cfg(unix)]
mod supervisor;
#[cfg(unix)]
mod workers;

use std::process::ExitCode;

use anyhow::Result;

#[cfg(unix)]
use job::Job;
pub(crate) use options::{Options, ranks_per_host, refusal, seconds};

/// Runs this host's share of a job. Call it before any thread is started.
#[cfg(unix)]
pub(crate) fn run(options: Options) -> Result<ExitCode> {
    let job = Job::new(options)?;
    if let Some(invitation) = job.invitation() {
        crate::console::say(invitation);
    }
    // Both halves of the launcher own the folder, so that it goes even if one is killed.
    let folder = workers::make_folder()?;
    guard::run(|events| supervisor::supervise(&job, folder.path(), &events))
}

#[cfg(not(unix))]
pub(crate) fn run(_: Options) -> Result<ExitCode> {
    anyhow::bail!(
        "only Unix systems can start ranks: set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, and start each one yourself"
    )
}
