//! Binds `benches/contenders/harness.h`, which the driver compiles and names in `BENCH_HARNESS`.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int};
use std::mem::MaybeUninit;
use std::slice;

use anyhow::{Context, Result};
use libloading::Library;

type Join = unsafe extern "C" fn(*const c_char, Option<extern "C" fn()>);
type Next = unsafe extern "C" fn(*mut RawCase) -> bool;

pub(crate) struct Harness {
    next_case: Next,
    next_batch: Next,
    _library: Library,
}

impl Harness {
    pub(crate) fn join(version: &str) -> Result<Self> {
        let path = std::env::var_os("BENCH_HARNESS")
            .context("this program is started by `cargo xtask bench`")?;
        let version = CString::new(version)?;
        // SAFETY: The library runs nothing when loaded, the types are those of its header, and it
        // stays loaded for as long as its functions are kept.
        unsafe {
            let library = Library::new(path)?;
            library.get::<Join>(b"harness_join")?(version.as_ptr(), None);
            let next_case = *library.get(b"harness_next_case")?;
            let next_batch = *library.get(b"harness_next_batch")?;
            Ok(Self { next_case, next_batch, _library: library })
        }
    }

    pub(crate) fn next_case(&mut self) -> Option<Case<'_>> {
        let mut raw = MaybeUninit::uninit();
        // SAFETY: The harness writes the whole case before it returns true.
        let raw = unsafe { (self.next_case)(raw.as_mut_ptr()).then(|| raw.assume_init())? };
        Some(Case { raw, harness: self })
    }
}

pub(crate) struct Case<'a> {
    raw: RawCase,
    harness: &'a mut Harness,
}

impl Case<'_> {
    /// Times `call` on the harness's input and output, or on `own_buffers`.
    pub(crate) fn time<Error>(
        self,
        own_buffers: Option<(&mut [f32], &mut [f32])>,
        call: impl Fn(Collective, &mut [f32], &mut [f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Self { mut raw, harness } = self;
        if let Some((input, output)) = own_buffers {
            raw.input = input[..raw.input_len].as_mut_ptr();
            raw.output = output[..raw.output_len].as_mut_ptr();
        }
        // SAFETY: The case is the harness's latest, and its buffers have the lengths that it gives.
        while unsafe { (harness.next_batch)(&raw mut raw) } {
            // SAFETY: The two are apart, and the harness leaves them alone until it is called again.
            let (input, output) = unsafe {
                let input = slice::from_raw_parts_mut(raw.input, raw.input_len);
                (input, slice::from_raw_parts_mut(raw.output, raw.output_len))
            };
            (0..raw.calls).try_for_each(|_| call(raw.collective, input, output))?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
#[expect(dead_code, reason = "the harness makes them")]
pub(crate) enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
}

#[repr(C)]
struct RawCase {
    collective: Collective,
    rank: c_int,
    ranks: c_int,
    count: usize,
    block: usize,
    calls: usize,
    input: *mut f32,
    output: *mut f32,
    input_len: usize,
    output_len: usize,
    algorithm: [c_char; 64],
}
