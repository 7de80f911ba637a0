//! The backend over an MPI library, such as Open MPI or MPICH.
//!
//! It calls MPI through the `mpi` crate's bindings and not its wrappers, which drop return codes.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.
//!
//! # Building and starting
//!
//! The build finds MPI through `mpicc`, or through `MPICC` or `MPI_PKG_CONFIG` if one is set. After
//! changing them, run `cargo clean -p mpi-sys`.
//!
//! One rank needs no launcher, and several need an MPI launcher. Where neither Slurm nor
//! `MASTER_ADDR` names rank 0's host, the ranks learn its address through MPI. `BURNRING_IFNAME`
//! governs only burnring's own connections. MPI has its own settings, such as `--mca
//! btl_tcp_if_include`.
//!
//! A program that uses MPI itself initialises it first, with `MPI_THREAD_MULTIPLE`. burnring then
//! leaves finalising and the error handler of `MPI_COMM_WORLD` to the program. Each group has its
//! own communicator. Open MPI makes one by messages on `MPI_COMM_WORLD`, so have no receive pending
//! there while a group forms.
//!
//! # Calls
//!
//! MPI's own collectives serve broadcasts, barriers, all-gathers of equal lengths, and these
//! reductions: sums and products of 32 and 64-bit numbers, the minimum and maximum of signed
//! integers, and bitwise reductions of integers. A reduce-scatter also needs equal shares. The rest
//! is composed from MPI's messages and burnring's kernels. Buffers may be longer than 4 GiB. Tagged
//! messages use the native transports. MPI's errors are returned, and do not abort the job.
//!
//! The native rounds around a call cost 4 to 9 µs beside MPI's shared memory and 10 to 18 µs beside
//! its TCP, in `cargo xtask bench-libraries` on 2 cores of an AMD EPYC, where those rounds use
//! shared memory. Long calls can beat a direct call on the whole buffer, because they are cut into
//! pieces that stay in the cache, on huge pages.
//!
//! # Ending
//!
//! burnring finalises the MPI that it started when the process exits. With status 0 that waits for
//! the other ranks for as long as they work, or for up to 5 s if a group has failed. With another
//! status, on glibc, it does not wait, so the launcher ends the job.
//!
//! # After a loss
//!
//! Under Open MPI 4's `mpirun --enable-recovery`, or when a rank is only frozen, the survivors name
//! the rank and `shrink` gives them a new communicator. The MPI standard does not promise that a
//! library works after a loss. On one host Open MPI 4.1.4 does, and MPICH 4.0.2 does after a
//! freeze. A killed rank ends an MPICH job even with `-disable-auto-cleanup`. A loss while a group
//! forms can leave one thread polling inside MPI until the process exits. A job cannot grow, since
//! a joining rank is not in `MPI_COMM_WORLD`.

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
