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
//!
//! To test a card backend of your own, register it for [`SimulatedCard::API`], and give it a
//! [`Stream`] on the card from [`SimulatedCard::with_id`]. Its `enqueue` calls
//! `stream.launch(work.buffers(rank), kernel)`. The kernel gets the bytes of the inputs, may block,
//! and returns those of each output. `backend.rs` in this module is an example.
//!
//! To receive or scatter onto a card, call `group.set_device(card.clone())` first, or use
//! `recv_from_on`. Otherwise each result is on a new card. To run Burn's tensors or a trainer on a
//! card, call `stand_in_for_flex`.

mod backend;
mod events;
#[cfg(feature = "cpu")]
mod flex;
mod memory;
mod packed;
mod safeguard;
mod stream;
mod tensor;

use std::fmt;
use std::sync::Arc;

use burnring_core::{CardId, Event, register_device_memory};
use parking_lot::Mutex;

use events::{Compute, Order};
use memory::Memory;
pub use safeguard::Safeguard;
pub use stream::Stream;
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
