//! The backend over an MPI library, such as Open MPI or MPICH.
//!
//! It calls MPI through the `mpi` crate's bindings and not its wrappers, which drop return codes.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

mod collectives;
mod communicator;
mod datatypes;
mod ending;
mod runtime;
mod staging;

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

use burnring_core::{
    Backend, Bootstrap, CommError, CommResult, Composed, ErrorKind, WorldSize, wait_for,
};

use collectives::Mpi;
use communicator::Communicator;
pub use runtime::version;
use runtime::{World, world};

/// Every MPI has this many tags.
const TAGS: i32 = 1 << 15;

/// The lowest tag of a communicator that was left half made. Open MPI makes those with lower tags
/// first, so one with a higher tag would wait for ever.
static LOWEST_LEFT: AtomicI32 = AtomicI32::new(TAGS);

/// Makes a communicator of a group's ranks. It starts MPI, unless the program has.
pub fn open(group: Arc<dyn Bootstrap>) -> CommResult<Box<dyn Backend>> {
    let (rank, size, limit) = (group.rank(), group.world_size(), group.connect_timeout());
    let create = || {
        let world = wait_for("starting MPI", limit, || group.check(), world)?;
        ending::enrol(&group);
        let (members, lowest_left) = members(&*group, world)?;
        let tag = tag(&*group, lowest_left);
        let create = move || Communicator::of(&members, tag);
        wait_for("MPI_Comm_create_group", limit, || group.check(), create).inspect_err(|_| {
            LOWEST_LEFT.fetch_min(tag, Ordering::SeqCst);
        })
    };
    let communicator = create().inspect_err(|_| ending::expect_trouble())?;
    Ok(Box::new(Composed::new(Mpi::new(communicator, group), rank, size)))
}

/// Gathers the `card` of each process that the launcher started. Cards have one length. Through this
/// the ranks of a job that has no master address find each other.
pub fn swap_cards(card: Vec<u8>, size: WorldSize, limit: Duration) -> CommResult<Vec<Vec<u8>>> {
    let swap = move || match world()? {
        world if world.size as usize == size => communicator::gather_from_world(&card, world),
        world => Err(not_one_launch(size, world)),
    };
    wait_for("meeting through MPI", limit, || Ok(()), swap)
        .inspect_err(|_| ending::expect_trouble())
}

/// For each rank of the group, its rank in `MPI_COMM_WORLD`, which need not be alike. Also the least
/// of their [`LOWEST_LEFT`].
fn members(group: &dyn Bootstrap, world: World) -> CommResult<(Vec<i32>, i32)> {
    let (store, size) = (group.store(), group.world_size());
    let own = [world.rank, world.size, LOWEST_LEFT.load(Ordering::SeqCst)];
    store.set(&group.rank().to_string(), bytemuck::bytes_of(&own.map(i32::to_le)))?;
    let (mut members, mut lowest_left) = (Vec::new(), TAGS);
    for rank in 0..size {
        let place = store.get_from(rank, &rank.to_string())?;
        match bytemuck::try_pod_read_unaligned(&place).map(|it: [i32; 3]| it.map(i32::from_le)) {
            Ok([rank, of, left])
                if of == world.size && (0..of).contains(&rank) && !members.contains(&rank) =>
            {
                members.push(rank);
                lowest_left = lowest_left.min(left.max(0));
            }
            _ => return Err(not_one_launch(size, world)),
        }
    }
    Ok((members, lowest_left))
}

/// Tells apart groups that threads make at the same time. It is below `lowest_left`, and leaves room
/// for later losses.
fn tag(group: &dyn Bootstrap, lowest_left: i32) -> i32 {
    let [high, low, ..] = group.secret("tag");
    let choices = if lowest_left == TAGS { TAGS / 2 } else { lowest_left / 32 + 1 };
    (lowest_left - 1 - i32::from(u16::from_be_bytes([high, low])) % choices).max(0)
}

fn not_one_launch(size: WorldSize, world: World) -> CommError {
    let message = format!(
        "the group has {size} ranks, but they were not started together by an MPI launcher \
         (MPI_COMM_WORLD has {} here): start them with the mpirun of {} or with `srun --mpi=pmix`, \
         or use BURNRING_BACKEND=native",
        world.size,
        version().unwrap_or_else(|_| "this MPI".to_owned()),
    );
    CommError::new(ErrorKind::Startup, message)
}
