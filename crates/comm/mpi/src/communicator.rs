#![allow(unsafe_code)]

use std::ffi::c_int;

use burnring_core::CommResult;
use mpi::ffi;

use crate::runtime::{World, call};

/// An MPI communicator of one group's own, whose errors are returned.
pub(crate) struct Communicator(ffi::MPI_Comm);

// SAFETY: MPI runs at `MPI_THREAD_MULTIPLE`, so any thread may use a handle.
unsafe impl Send for Communicator {}
// SAFETY: As above.
unsafe impl Sync for Communicator {}

impl Communicator {
    /// Only `members`, which are distinct ranks of `MPI_COMM_WORLD`, take part. So it works for a
    /// subgroup, and for the survivors of a loss. It blocks until all have come.
    pub(crate) fn of(members: &[c_int], tag: c_int) -> CommResult<Self> {
        // SAFETY: The handles are MPI's own or were just made, and the count is that of `members`.
        unsafe {
            let (mut all, mut chosen) = (ffi::RSMPI_GROUP_NULL, ffi::RSMPI_GROUP_NULL);
            let (world, mut made) = (ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_NULL);
            call!(MPI_Comm_group(world, &mut all))?;
            call!(MPI_Group_incl(all, members.len() as c_int, members.as_ptr(), &mut chosen))?;
            call!(MPI_Group_free(&mut all))?;
            call!(MPI_Comm_create_group(world, chosen, tag, &mut made))?;
            call!(MPI_Group_free(&mut chosen))?;
            call!(MPI_Comm_set_errhandler(made, ffi::RSMPI_ERRORS_RETURN))?;
            Ok(Self(made))
        }
    }

    pub(crate) fn handle(&self) -> ffi::MPI_Comm {
        self.0
    }

    /// Not a destructor: a communicator on which a message may still arrive has to stay, or MPI would
    /// hand that message to the next one made.
    pub(crate) fn free(&mut self) {
        // SAFETY: The handle is valid, and MPI replaces it with the null one.
        let _ = unsafe { call!(MPI_Comm_free(&mut self.0)) };
    }
}

/// Blocks until each process has given bytes of the same short length.
pub(crate) fn gather_from_world(own: &[u8], world: World) -> CommResult<Vec<Vec<u8>>> {
    let (mut all, len) = (vec![0_u8; own.len() * world.size as usize], own.len() as c_int);
    // SAFETY: `all` has room for `len` bytes from each process.
    unsafe {
        let (from, into, byte) = (own.as_ptr().cast(), all.as_mut_ptr().cast(), ffi::RSMPI_UINT8_T);
        call!(MPI_Allgather(from, len, byte, into, len, byte, ffi::RSMPI_COMM_WORLD))?;
    }
    Ok(all.chunks(own.len().max(1)).map(<[u8]>::to_vec).collect())
}
