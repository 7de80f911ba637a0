//! A further trainer in a checkpoint, whatever the type of its model.

use burn::module::Module;
use burnring_core::CommResult;
use burnring_group::ProcessGroup;

use super::losses;
use crate::Trainer;
use crate::hex::Hex;
use crate::state_dict::load::{Loaded, Reading};
use crate::state_dict::manifest::Manifest;
use crate::state_dict::snapshot::{self, Shard};

pub(super) trait OtherTrainer {
    fn ranks(&self) -> &ProcessGroup;

    /// Like [`snapshot::take`], with the losses.
    fn snapshot(&mut self, group: &ProcessGroup, id: Hex) -> CommResult<(Shard, Option<Manifest>)>;

    fn load(&self, reading: &Reading, manifest: &Manifest, prefix: &str) -> CommResult<Loaded>;

    fn put(&mut self, loaded: Loaded) -> CommResult<()>;
}

impl<M: Module> OtherTrainer for Trainer<M> {
    fn ranks(&self) -> &ProcessGroup {
        self.group()
    }

    fn snapshot(&mut self, group: &ProcessGroup, id: Hex) -> CommResult<(Shard, Option<Manifest>)> {
        // Its replicas may have trained apart.
        self.on_replicas(|_, _| Ok(()))?;
        let (mut shard, mut manifest) = snapshot::take(group, self.replica(), id)?;
        if let Some(manifest) = &mut manifest {
            losses::add_whole(self.losses(), (manifest, &mut shard));
        }
        Ok((shard, manifest))
    }

    fn load(&self, reading: &Reading, manifest: &Manifest, prefix: &str) -> CommResult<Loaded> {
        reading.load(self.replica(), manifest, prefix, None)
    }

    fn put(&mut self, loaded: Loaded) -> CommResult<()> {
        let mut loaded = Some(loaded);
        self.restore(|_, replica| Ok(loaded.take().map(|loaded| loaded.put_into(replica))))?;
        self.awaits_batches = self.replica().progress.data_order.is_some();
        Ok(())
    }
}
