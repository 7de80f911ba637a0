use std::collections::BTreeMap;
use std::sync::Arc;

/// What [DiLoCo's](crate::Diloco) outer optimizer keeps. It is on the host, so it takes no memory of a device,
/// and has the same bits on replicas with unlike ones.
#[derive(Clone, Default)]
pub(crate) struct OuterState {
    pub(crate) is_used: bool,
    /// Which of the replicas that train apart this rank belongs to.
    pub(crate) replica: usize,
    /// By slot, from the first step on.
    pub(crate) slots: BTreeMap<usize, OuterSlot>,
}

#[derive(Clone)]
pub(crate) struct OuterSlot {
    /// The global weights, from which each replica's progress is measured.
    pub(crate) weights: Arc<[f32]>,
    pub(crate) momentum: Arc<[f32]>,
}
