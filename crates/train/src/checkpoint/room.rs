//! Finds a disk that is too full for a checkpoint before there is any training to lose.

use std::path::Path;

use burn::module::Module;
use burnring_core::CommResult;

use super::marker::Marker;
use crate::state_dict::fields::fields;
use crate::state_dict::unusable;

/// Refuses a `directory` with no room for `model`. Only a step shows what the optimizer will add.
pub(super) fn check_room(directory: &Path, model: &impl Module) -> CommResult<()> {
    let sizes = fields(model).into_iter().map(|(field, _)| {
        field.region.whole.iter().product::<usize>() as u64 * field.dtype.size() as u64
    });
    check(directory, sizes.sum())
}

fn check(directory: &Path, needed: u64) -> CommResult<()> {
    match free_bytes(directory) {
        // The next save makes room by removing those that were cut short.
        Some(free) if free < needed && Marker::all_in(directory)?.is_empty() => {
            let problem = format!(
                "has {free} bytes free, and the weights alone take {needed}. Make room, or save \
                 to another directory"
            );
            Err(unusable(directory, problem))
        }
        _ => Ok(()),
    }
}

#[cfg(unix)]
fn free_bytes(directory: &Path) -> Option<u64> {
    // A file system that does not know its size gives 0.
    let disk = rustix::fs::statvfs(directory).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bfree.saturating_mul(disk.f_frsize))
}

#[cfg(not(unix))]
fn free_bytes(_: &Path) -> Option<u64> {
    None
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn weights_that_do_not_fit_are_refused() {
        let directory = tempfile::tempdir().unwrap();
        check(directory.path(), 1000).unwrap();
        let error = check(directory.path(), 1 << 62).unwrap_err();
        assert!(error.to_string().contains("the weights alone take"), "{error}");
    }
}
