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

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use burnring_core::{
    Backend, Bootstrap, CommError, CommResult, Composed, ErrorKind, WorldSize, wait_for,
};

use collectives::Mpi;
use communicator::Communicator;
pub use runtime::version;
use runtime::{World, world};

/// Makes a communicator of a group's ranks. It starts MPI, unless the program has.
pub fn open(group: Arc<dyn Bootstrap>) -> CommResult<Box<dyn Backend>> {
    let (rank, size, limit) = (group.rank(), group.world_size(), group.connect_timeout());
    let create = || {
        let world = wait_for("starting MPI", limit, || group.check(), world)?;
        ending::enrol(&group);
        let members = members(&*group, world)?;
        // Tells apart groups that threads make at the same time. Every MPI has tags up to 32,767.
        let [high, low, ..] = group.secret("tag");
        let tag = i32::from(u16::from_be_bytes([high, low]) >> 1);
        let create = move || Communicator::of(&members, tag);
        wait_for("MPI_Comm_create_group", limit, || group.check(), create)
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

/// For each rank of the group, its rank in `MPI_COMM_WORLD`. The two need not be alike.
fn members(group: &dyn Bootstrap, world: World) -> CommResult<Vec<i32>> {
    let (store, size) = (group.store(), group.world_size());
    store.set(
        &group.rank().to_string(),
        bytemuck::bytes_of(&[world.rank, world.size].map(i32::to_le)),
    )?;
    let mut seen = HashSet::new();
    let member = |rank: usize| {
        let place = store.get_from(rank, &rank.to_string())?;
        match bytemuck::try_pod_read_unaligned(&place).map(|it: [i32; 2]| it.map(i32::from_le)) {
            Ok([rank, of]) if of == world.size && (0..of).contains(&rank) && seen.insert(rank) => {
                Ok(rank)
            }
            _ => Err(not_one_launch(size, world)),
        }
    };
    (0..size).map(member).collect()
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
