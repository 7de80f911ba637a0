//! Keeps the ranks together through work that may fail on only some.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use burnring::{CommError, ErrorKind, ProcessGroup, ReduceOp};

/// Makes one rank's failure, such as a file that only its host lacks, the failure of all.
pub(crate) fn on_every_rank<T>(group: &ProcessGroup, own: Result<T>) -> Result<T> {
    let errors = group.all_gather_object(&own.as_ref().err().map(|error| format!("{error:#}")))?;
    match errors.iter().enumerate().find_map(|(rank, error)| Some((rank, error.as_ref()?))) {
        Some((rank, error)) if errors.contains(&None) && rank > 0 => {
            bail!("on rank {rank}, {error}")
        }
        Some((_, error)) => bail!("{error}"),
        None => own,
    }
}

/// Runs `work` on the ranks for which `is_chosen`. It may outlast any timeout, since all keep meeting meanwhile.
pub(crate) fn patiently<T: Send>(
    group: &ProcessGroup,
    is_chosen: bool,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<Option<T>> {
    std::thread::scope(|scope| {
        let thread = is_chosen.then(|| scope.spawn(work));
        let is_busy = || u8::from(thread.as_ref().is_some_and(|thread| !thread.is_finished()));
        while group.all_reduce(vec![is_busy()], ReduceOp::Max)? == [1] {
            std::thread::sleep(Duration::from_millis(20));
        }
        let own = thread
            .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        on_every_rank(group, own.transpose())
    })
}

/// Shows an error on rank 0 alone if all ranks have it, and otherwise returns it.
pub(crate) fn reported_once(group: &ProcessGroup, outcome: Result<ExitCode>) -> Result<ExitCode> {
    let Err(error) = &outcome else { return outcome };
    let kind = error.downcast_ref().map(CommError::kind);
    let is_common = matches!(
        kind,
        None | Some(ErrorKind::Mismatch | ErrorKind::Storage | ErrorKind::ErroredInput)
    );
    if is_common && group.rank() == 0 {
        eprintln!("error: {error:#}");
    }
    // The launcher ends the job at the first exit.
    if is_common && (group.barrier().is_ok() || group.rank() == 0) {
        Ok(ExitCode::FAILURE)
    } else {
        outcome
    }
}
