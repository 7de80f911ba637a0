//! A card that exists only in software, for testing what a real one would do.
//!
//! It is as unforgiving as a card may be. Work runs as late as its events allow, the host cannot read
//! its memory, and memory is gone the moment that it is freed. So a missing event or an early free
//! gives a wrong value, where a real card would give the right one nearly every time.
//!
//! ```
//! # use burnring_core::{Counters, ReduceOp};
//! # use burnring_testkit::card::SimulatedCard;
//! SimulatedCard::ranks(3).on_threads(|group| {
//!     let own = SimulatedCard::new().upload([group.rank() as f32].into());
//!     let (sum, counted) = Counters::during(|| group.all_reduce(own, ReduceOp::Sum).unwrap());
//!     assert_eq!((sum.download(), counted.host_bytes), ([3.0_f32].into(), 0));
//! });
//! ```

mod backend;
#[cfg(feature = "cpu")]
mod flex;
mod memory;
mod packed;
mod stream;
mod tensor;

use std::fmt;
use std::sync::Arc;

use burnring_core::{CardId, Event, WorldSize, register_device_memory};
use burnring_group::register_card_backend;
use parking_lot::Mutex;

use crate::Ranks;
use memory::Memory;
pub use stream::Stream;
use stream::{Compute, Order};
pub use tensor::SimulatedTensor;

/// One card. A clone is another handle to it.
#[derive(Clone)]
pub struct SimulatedCard(Arc<Hardware>);

struct Hardware {
    id: CardId,
    memory: Arc<Memory>,
    /// The stream of the framework that makes the tensors.
    compute: Arc<Compute>,
    order: Arc<Order>,
    omitted: Option<Safeguard>,
}

/// What keeps work on a card in order. A card can be made to [ignore](SimulatedCard::without) one,
/// which shows that a test would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Safeguard {
    /// A collective waits for the work that computes its input.
    InputEvent,
    /// A collective waits for the last tenant of its output's memory.
    AllocationEvent,
    /// Work on a result waits for the collective.
    ResultEvent,
    /// A collective waits for the one that another group queued before it.
    GroupEvent,
    /// An input stays allocated until the collective is done.
    InputHeld,
}

impl Safeguard {
    /// Every one.
    pub const ALL: &[Self] = &[
        Self::InputEvent,
        Self::AllocationEvent,
        Self::ResultEvent,
        Self::GroupEvent,
        Self::InputHeld,
    ];
}

impl SimulatedCard {
    /// The [`CardId::api`] of these cards.
    pub const API: &str = "simulated";

    /// Makes a card, and registers its memory.
    pub fn new() -> Self {
        Self::with(None)
    }

    /// Makes a card on which `safeguard` has no effect.
    pub fn without(safeguard: Safeguard) -> Self {
        Self::with(Some(safeguard))
    }

    /// A job whose backend works on these cards, as NCCL does on real ones.
    pub fn ranks(count: WorldSize) -> Ranks {
        Self::register_backend();
        Ranks::new(count).configure(|_, settings| settings.backend(Self::API))
    }

    /// Lets a job's settings choose that backend, as `simulated`.
    pub fn register_backend() {
        register_card_backend(Self::API, Self::API, backend::open).expect("the name is free");
    }

    /// The card that a backend is opened on.
    ///
    /// # Panics
    ///
    /// If `id` is not that of a simulated card.
    pub fn with_id(id: CardId) -> Self {
        assert_eq!(id.api, Self::API, "{id} is not simulated");
        CARDS.lock()[id.index].clone()
    }

    /// Its name in a [`CardBuffer`](burnring_core::CardBuffer).
    pub fn id(&self) -> CardId {
        self.0.id
    }

    /// Makes the framework's later work wait for `event` of a [`Stream`], as if it were a long kernel.
    pub fn wait_event(&self, event: Arc<dyn Event>) {
        self.0.compute.wait_event(event);
    }

    fn with(omitted: Option<Safeguard>) -> Self {
        let mut cards = CARDS.lock();
        let id = CardId { api: Self::API, index: cards.len() };
        let (memory, compute, order) = Default::default();
        let card = Self(Arc::new(Hardware { id, memory, compute, order, omitted }));
        register_device_memory(Arc::new(card.clone()));
        cards.push(card.clone());
        card
    }

    fn omits(&self, safeguard: Safeguard) -> bool {
        self.0.omitted == Some(safeguard)
    }
}

/// By index.
static CARDS: Mutex<Vec<SimulatedCard>> = Mutex::new(Vec::new());

impl Default for SimulatedCard {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for SimulatedCard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id())
    }
}
