//! The ranks that share a host.

use burnring_core::{Bootstrap, CommResult, Rank};

pub(super) fn neighbours(job: &dyn Bootstrap) -> impl Iterator<Item = Rank> {
    (0..job.world_size()).filter(|rank| job.host_of(*rank) == job.host_of(job.rank()))
}

/// This rank's number on its host. Those that were `given` none take the free numbers in order.
pub(super) fn local_rank(job: &dyn Bootstrap, given: Option<usize>) -> CommResult<usize> {
    let store = job.store().scoped("local ranks");
    store.set(&job.rank().to_string(), given.map(|it| it.to_string()).unwrap_or_default())?;
    if let Some(given) = given {
        return Ok(given);
    }
    let (mut taken, mut ahead) = (Vec::new(), 0);
    for rank in neighbours(job) {
        match String::from_utf8_lossy(&store.get_from(rank, &rank.to_string())?).parse() {
            Ok(number) => taken.push(number),
            Err(_) => ahead += usize::from(rank < job.rank()),
        }
    }
    Ok((0..).filter(|number| !taken.contains(number)).nth(ahead).unwrap_or_default())
}
