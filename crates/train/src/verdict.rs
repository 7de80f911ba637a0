//! Makes one rank's failure every rank's, so that none waits for it.

use burnring_core::{CommResult, RankList};
use burnring_group::ProcessGroup;

/// Returns `own` if all ranks succeeded, and otherwise the first failure.
pub(crate) fn agreed<T>(group: &ProcessGroup, own: CommResult<T>) -> CommResult<T> {
    verdict(group, own)?
}

/// Like [`agreed`], with a failure to communicate kept apart as the outer error.
pub(crate) fn verdict<T>(group: &ProcessGroup, own: CommResult<T>) -> CommResult<CommResult<T>> {
    let errors = group.all_gather_object(&own.as_ref().err().cloned())?;
    let Some(first) = errors.iter().flatten().next() else { return Ok(own) };
    let ranks: Vec<_> =
        (0..errors.len()).filter(|&rank| errors[rank].as_ref() == Some(first)).collect();
    Ok(Err(match ranks.len() == errors.len() {
        // An error that all have found together may know better whom it is about.
        true if !first.ranks().is_empty() => first.clone(),
        true => first.clone().about(ranks),
        false => first.clone().context(format_args!("on {}", RankList(&ranks))).about(ranks),
    }))
}

/// Waits until the results that `group` has only queued are there, on every rank's card. Nothing may
/// be kept of them before.
pub(crate) fn confirm_queued(group: &ProcessGroup) -> CommResult<()> {
    group.card_backend().map_or(Ok(()), |_| group.barrier())
}
