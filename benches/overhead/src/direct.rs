//! The libraries' own calls, with no burnring in between.

#![allow(unsafe_code)]

use anyhow::{Result, bail};
use burnring_group::ProcessGroup;

/// Makes later runs sum this many floats here.
type Prepare = unsafe extern "C" fn(*mut f32, usize);

/// Sums in the way of this number, and returns where the result is.
type Run = unsafe extern "C" fn(usize) -> *const f32;

/// One library's ways to sum a buffer.
pub(crate) struct Direct {
    pub(crate) ways: &'static [&'static str],
    prepare: Prepare,
    run: Run,
    /// Never freed, since the library keeps its address.
    values: *mut [f32],
}

impl Direct {
    /// For the library that is the backend of `group`. All ranks call it.
    pub(crate) fn beside(group: &ProcessGroup) -> Result<Self> {
        type Open = fn(&ProcessGroup) -> Result<(&'static [&'static str], Prepare, Run)>;
        let libraries: &[(&str, Open)] = &[
            #[cfg(feature = "mpi")]
            ("mpi", mpi),
            #[cfg(feature = "gloo")]
            ("gloo", gloo),
        ];
        let Some((_, open)) = libraries.iter().find(|(name, _)| *name == group.backend_name())
        else {
            bail!("BURNRING_BACKEND must be mpi or gloo");
        };
        let (ways, prepare, run) = open(group)?;
        Ok(Self { ways, prepare, run, values: Vec::new().leak() })
    }

    /// Moves on to a buffer of `count` floats. All ranks call it.
    pub(crate) fn resize(&mut self, count: usize) {
        self.values = vec![0.0; count].leak();
        // SAFETY: The buffer has that many floats, for ever.
        unsafe { (self.prepare)(self.values.cast(), count) };
    }

    pub(crate) fn values(&mut self) -> &mut [f32] {
        // SAFETY: The library uses the buffer only during a run.
        unsafe { &mut *self.values }
    }

    pub(crate) fn run(&mut self, way: usize) -> &[f32] {
        assert!(way < self.ways.len() && !self.values.is_empty());
        // SAFETY: The way exists, and its result is as long as the prepared buffer.
        unsafe { std::slice::from_raw_parts((self.run)(way), self.values.len()) }
    }
}

/// The group has started MPI.
#[cfg(feature = "mpi")]
fn mpi(_: &ProcessGroup) -> Result<(&'static [&'static str], Prepare, Run)> {
    unsafe extern "C" {
        fn direct_mpi_prepare(values: *mut f32, count: usize);
        fn direct_mpi_run(way: usize) -> *const f32;
    }
    let ways = &["MPI_Allreduce in place", "MPI_Allreduce", "MPI_Iallreduce"];
    Ok((ways, direct_mpi_prepare, direct_mpi_run))
}

#[cfg(feature = "gloo")]
fn gloo(group: &ProcessGroup) -> Result<(&'static [&'static str], Prepare, Run)> {
    unsafe extern "C" {
        fn direct_gloo_connect(rank: i32, size: i32, folder: *const std::ffi::c_char);
        fn direct_gloo_prepare(values: *mut f32, count: usize);
        fn direct_gloo_run(way: usize) -> *const f32;
    }
    let folder = tempfile::tempdir()?;
    let path = group.all_gather(folder.path().as_os_str().as_encoded_bytes().to_vec())?.remove(0);
    let path = std::ffi::CString::new(path)?;
    // SAFETY: The path is a C string.
    unsafe { direct_gloo_connect(group.rank() as i32, group.world_size() as i32, path.as_ptr()) };
    group.barrier()?;
    let ways = &[
        "allreduce, ring",
        "allreduce, bcube",
        "allreduce, ring of 4 MiB segments",
        "AllreduceRingChunked",
        "AllreduceHalvingDoubling",
    ];
    Ok((ways, direct_gloo_prepare, direct_gloo_run))
}
