//! The suite that every transport and backend must pass, the built-in ones too.
//!
//! ```no_run
//! # fn register() {}
//! # use burnring_testkit::conformance;
//! register(); // Calls `register_transport("carrier-pigeon", …)`.
//! conformance::check_transport("carrier-pigeon");
//! ```
//!
//! Each check panics if it fails, and says what was wrong.

mod buckets;
mod card;
mod collectives;
mod concurrency;
mod device_memory;
mod disagreement;
mod endings;
mod messages;
mod pattern;
#[doc(hidden)]
pub mod reference;
#[cfg(feature = "burn")]
mod tensors;

use burnring_core::{ErrorKind, ReduceOp, WorldSize};
use burnring_group::{ProcessGroup, Settings};

use crate::Ranks;
pub use card::check_card;
pub use device_memory::check_device_memory;
#[cfg(feature = "burn")]
pub use tensors::{check_device, check_tensors};

/// Beyond 8 ranks the handshake takes two rounds in shared memory. On sockets, 3 or more meet at a hub.
const SIZES: [usize; 5] = [1, 2, 3, 5, 11];

/// Runs the whole suite on the transport `name`, with threads as ranks.
///
/// That is [`check_group`] on 1, 2, 3, 5 and 11 ranks, and a lost rank. It fails if no pair of
/// ranks used the transport.
pub fn check_transport(name: &str) {
    check_all(
        name,
        |count| ranks(count, Settings::transport, name),
        |group| {
            let uses =
                |rank| group.transport_to(rank).is_some_and(|used| used.eq_ignore_ascii_case(name));
            (0..group.world_size()).any(uses)
        },
    );
}

/// Runs the whole suite on the backend `name`, with threads as ranks. It also checks that a call which
/// waits for an absent rank ends on an abort, and on its timeout.
pub fn check_backend(name: &str) {
    let ranks = |count| ranks(count, Settings::backend, name);
    endings::abort(&ranks(2));
    endings::timeout(&ranks(2));
    check_all(name, ranks, |group| group.backend_name().eq_ignore_ascii_case(name));
}

/// Runs the checks that leave a group whole. All its ranks call this, under any launcher, which is
/// the way to check what cannot have several ranks in one process.
///
/// It compares every dtype and reduction with a sequential reference, and checks NaNs, lengths from
/// 0 to 13 MB, uneven pieces, equal bits on all ranks, subgroups, messages out of order, many calls
/// in flight, mismatched calls and errored inputs.
pub fn check_group(group: &ProcessGroup) {
    collectives::every_reduction(group);
    collectives::floats_at_the_edges(group);
    collectives::long_reductions(group);
    collectives::every_length(group);
    collectives::uneven_pieces(group);
    collectives::same_bits_everywhere(group);
    collectives::subgroups(group);
    messages::any_order(group);
    messages::ring(group);
    concurrency::many_in_flight(group);
    disagreement::mismatches(group);
    disagreement::errored_input(group);
}

fn ranks(count: WorldSize, choose: fn(Settings, String) -> Settings, name: &str) -> Ranks {
    let name = name.to_owned();
    Ranks::new(count).configure(move |_, settings| choose(settings, name.clone()))
}

fn check_all(
    name: &str,
    ranks: impl Fn(WorldSize) -> Ranks,
    is_in_use: impl Fn(&ProcessGroup) -> bool + Sync,
) {
    let mut used = false;
    for size in SIZES {
        let uses = ranks(size).on_threads(|group| {
            check_group(&group);
            is_in_use(&group)
        });
        used |= size > 1 && uses.contains(&true);
    }
    assert!(used, "no two ranks used {name}, so nothing of it was checked");

    ranks(4).on_threads(|group| {
        if group.rank() != 2 {
            let error = group.all_reduce(vec![1_u8; 1 << 20], ReduceOp::Sum).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]), "{error}");
        }
    });
}
