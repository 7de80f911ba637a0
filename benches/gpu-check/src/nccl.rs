//! Starts the checks on NCCL, in which each rank takes a CUDA card.

use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};
use burnring::DistributedBackend;
use burnring::device::{Adapter, Kind};

use crate::checks::Check;
use crate::report::{Report, SKIPPED};
use crate::{Flags, job, pytorch, strategies};

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

pub(crate) fn check(flags: &Flags, adapters: &[Adapter], report: &mut Report) -> Result<()> {
    let checks: Vec<_> = flags.checks().filter(|check| check.runs_on_nccl()).collect();
    if checks.is_empty() {
        return Ok(());
    }
    let cards = adapters.iter().filter(|adapter| adapter.kind == Kind::Cuda).count();
    let library = match find(&flags.python, cards) {
        Ok(library) => library,
        Err(why) => {
            println!("\nNCCL");
            for check in checks {
                report.record(check.title(), |_| Ok(format!("{SKIPPED}{why:#}")));
            }
            return Ok(());
        }
    };
    println!("\nNCCL {}, with cards: {cards}", library.version);
    let several = cards.clamp(2, strategies::MAX_RANKS);
    for check in checks {
        let counts = match check {
            Check::Nccl => vec![1, several],
            Check::Collectives | Check::FinetuneSpeed => {
                vec![flags.speed.ranks.map_or(cards.max(2), usize::from)]
            }
            _ => vec![several],
        };
        for count in counts {
            let mut ranks = job::ranks(check, count, None)?;
            for (rank, command) in ranks.iter_mut().enumerate() {
                command.envs(library.path.iter().map(|path| (LIBRARY_PATH, path)));
                // That check fails unless NCCL is used, which several ranks must do with nothing set.
                let backend = if check == Check::Nccl && count > 1 { "auto" } else { "nccl" };
                command.envs([("BURNRING_BACKEND", backend), ("NCCL_SOCKET_IFNAME", "lo")]);
                if count > cards {
                    // NCCL refuses two ranks on one card only if it takes them to be on one host.
                    command.env("NCCL_HOSTID", format!("rank-{rank}")).env("NCCL_IB_DISABLE", "1");
                }
            }
            let sharing = if count > cards { " that shares a card, over loopback" } else { "" };
            let title = format!("{}, in a group of {count}{sharing}", check.title());
            report.record(&title, |deadline| job::run(ranks, deadline));
        }
    }
    Ok(())
}

struct Library {
    version: String,
    /// The library path that leads to it, if the user's own does not.
    path: Option<OsString>,
}

/// Prefers PyTorch's copy, so that the two are timed on the same one.
fn find(python: &Path, cards: usize) -> Result<Library> {
    burnring::nccl::card_count()?;
    ensure!(cards > 0, "no card is reached through CUDA, which needs a build with --cuda");
    let file = pytorch::find(python).ok().and_then(|found| found.nccl_file);
    let Some(folder) = file.as_deref().and_then(Path::parent) else { return load(None) };
    let usual = env::var_os(LIBRARY_PATH).filter(|path| !path.is_empty());
    let folders = [folder.to_owned()].into_iter().chain(usual.iter().flat_map(env::split_paths));
    load(Some(env::join_paths(folders)?)).or_else(|_| load(None))
}

/// Asks a new process, since the loader reads the library path only as one starts.
fn load(path: Option<OsString>) -> Result<Library> {
    let mut command = job::this_program()?;
    command.arg("--nccl-version").envs(path.iter().map(|path| (LIBRARY_PATH, path)));
    Ok(Library { version: job::run(vec![command], Duration::from_secs(60))?, path })
}

pub(crate) fn print_version() -> Result<()> {
    print!("{}", DistributedBackend::NCCL.version()?);
    Ok(())
}
