use burnring_core::{Bootstrap, CommResult};

use super::neighbours::neighbours;

/// Whether the ranks of this host have a core each.
///
/// A launcher may bind each rank to one core, so they pool the sets of cores that they may use.
pub(super) fn each_rank_has_one(job: &dyn Bootstrap) -> CommResult<bool> {
    let usable = std::thread::available_parallelism().map_or(1, usize::from);
    let ranks = neighbours(job).count();
    let own = allowed_cores().filter(|_| ranks > 1);
    let Some(mut pooled) = own else { return Ok(ranks <= usable) };

    let store = job.store().scoped("cores");
    store.set(&job.rank().to_string(), &pooled)?;
    let count = |bits: &[u8]| bits.iter().map(|byte| byte.count_ones() as usize).sum::<usize>();
    if usable < count(&pooled) {
        // A container's quota is the limit, and all its ranks share it.
        return Ok(ranks <= usable);
    }
    for rank in neighbours(job) {
        let theirs = store.get_from(rank, &rank.to_string())?;
        pooled.iter_mut().zip(theirs).for_each(|(pooled, theirs)| *pooled |= theirs);
    }
    Ok(ranks <= count(&pooled))
}

/// One bit for each core.
#[cfg(target_os = "linux")]
fn allowed_cores() -> Option<Vec<u8>> {
    use rustix::thread::{CpuSet, sched_getaffinity};

    let allowed = sched_getaffinity(None).ok();
    let is_allowed = |core| allowed.as_ref().is_none_or(|set| set.is_set(core));
    let byte = |index: usize| (0..8).map(|bit| u8::from(is_allowed(index * 8 + bit)) << bit).sum();
    Some((0..CpuSet::MAX_CPU / 8).map(byte).collect())
}

#[cfg(not(target_os = "linux"))]
fn allowed_cores() -> Option<Vec<u8>> {
    None
}
