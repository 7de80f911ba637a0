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

mod collectives;
mod concurrency;
mod disagreement;
mod messages;
pub mod reference;
#[cfg(feature = "burn")]
mod tensors;

use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::{ProcessGroup, Settings};

use crate::Ranks;
#[cfg(feature = "burn")]
pub use tensors::{check_device, check_tensors};

/// Beyond 8 ranks the opening exchange takes two rounds on every kind of link.
const SIZES: [usize; 5] = [1, 2, 3, 5, 11];

/// Runs the whole suite on the transport `name`, with threads as ranks.
pub fn check_transport(name: &str) {
    check_all(name, Settings::transport, |group| {
        let uses =
            |rank| group.transport_to(rank).is_some_and(|used| used.eq_ignore_ascii_case(name));
        (0..group.world_size()).any(uses)
    });
}

/// Runs the whole suite on the backend `name`, with threads as ranks.
pub fn check_backend(name: &str) {
    check_all(name, Settings::backend, |group| group.backend_name().eq_ignore_ascii_case(name));
}

/// Runs the checks that leave a group whole. All its ranks call this, under any launcher, which is
/// the way to check what cannot have several ranks in one process.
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

fn check_all(
    name: &str,
    choose: fn(Settings, String) -> Settings,
    is_in_use: impl Fn(&ProcessGroup) -> bool + Sync,
) {
    let ranks = |count| {
        let name = name.to_owned();
        Ranks::new(count).configure(move |_, settings| choose(settings, name.clone()))
    };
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
