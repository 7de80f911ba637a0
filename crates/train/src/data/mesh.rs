//! Divides batches among the ranks of a mesh.

use burnring_core::{CommError, CommResult, ErrorKind};
use burnring_group::ProcessGroup;

use super::Batches;
use crate::agreement::{Fact, agree};
use crate::devices::kind_of;
use crate::groups::MeshGroups;
use crate::outcome::agreed;
use crate::random::watch_draws;

impl<B: Send + 'static> Batches<B> {
    /// Every rank must call it, with the same batches.
    pub(crate) fn divide_on(&mut self, groups: &MeshGroups) -> CommResult<()> {
        self.divide(&groups.whole)?;
        let Some(sharing) = &groups.batch else { return Ok(()) };
        // The whole mesh has compared its batches, but only some axes divide them.
        agreed(&groups.whole, self.divide(&groups.data))?;
        let part = Fact::new("the part of a shared batch", format!("{:?}", self.places));
        agreed(&groups.whole, agree(sharing, &vec![part]))?;
        agreed(&groups.whole, self.check_batcher(sharing))
    }

    /// Refuses a batcher that draws if the ranks of `group`, which share a batch, give it unlike
    /// devices. Those draw different numbers from one seed.
    fn check_batcher(&mut self, group: &ProcessGroup) -> CommResult<()> {
        let device = self.device().clone().without_autodiff();
        let kinds = group.all_gather_object(&kind_of(&device))?;
        let odd = kinds.iter().position(|kind| *kind != kinds[0]);
        let odd = odd.filter(|_| watch_draws(&device, || self.own_part(1).next()).1);
        odd.map_or(Ok(()), |odd| {
            let [first, other] =
                [0, odd].map(|rank| format!("{} for rank {}", kinds[rank], group.job_ranks()[rank]));
            let message = format!(
                "the batcher draws random numbers from its device, which is {first} but {other}, so \
                 these ranks would not have the same batch. Give the sampler one kind of device on \
                 all of them, and move the batch afterwards"
            );
            Err(CommError::new(ErrorKind::Mismatch, message))
        })
    }
}
