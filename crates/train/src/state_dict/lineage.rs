//! Tells the checkpoints that a run descends from, which it may replace, from all others.

use super::manifest::Manifest;
use crate::hex::Hex;
use crate::lineage::{Ancestor, Lineage};

impl Lineage {
    /// Starts a run from the checkpoint of `manifest`, which has had this many `updates`.
    pub(crate) fn resume(&mut self, manifest: &Manifest, updates: u64) {
        // Not a random one, since any rank of an elastic job may come to save.
        self.run = Hex::of([self.run.0, manifest.id.0].map(u64::to_le_bytes).as_flattened());
        self.ancestors.clone_from(&manifest.ancestors);
        self.ancestors.push(Ancestor { run: manifest.run, updates });
    }

    /// Whether the trainer's state was once that of this checkpoint.
    pub(crate) fn includes(&self, manifest: &Manifest, updates: u64) -> bool {
        let leads_here = |it: &Ancestor| it.run == manifest.run && it.updates >= updates;
        manifest.run == self.run || self.ancestors.iter().any(leads_here)
    }

    /// Whether this run and that of `manifest` go back to the same first one.
    pub(crate) fn is_related_to(&self, manifest: &Manifest) -> bool {
        let first = |ancestors: &[Ancestor], run| ancestors.first().map_or(run, |it| it.run);
        first(&self.ancestors, self.run) == first(&manifest.ancestors, manifest.run)
    }
}
