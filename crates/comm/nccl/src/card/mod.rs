//! A CUDA card, and the streams, events, memory and kernels that this crate keeps on it.

#![allow(unsafe_code)]

mod division;
mod staging;
mod stream;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::marker::PhantomData;
use std::sync::OnceLock;

use burn_std::DType;
use burnring_core::{CommError, CommResult, ErrorKind};
use cudarc::driver::sys::{CUcontext, CUdeviceptr, CUpointer_attribute};
use parking_lot::Mutex;

pub(crate) use division::Division;
pub(crate) use staging::Staging;
pub(crate) use stream::{Event, Stream};

use crate::bindings::Driver;
use crate::turns::Turns;

/// Calls a function of the driver, and turns its code into a result.
macro_rules! cuda {
    ($driver:expr, $function:ident($($argument:expr),*)) => {
        $crate::bindings::Driver::check(stringify!($function), ($driver.$function)($($argument),*))
    };
}
use cuda;

/// A card's primary context, which Burn and every user of CUDA's runtime work in too. It is kept
/// until the process ends.
pub(crate) struct Card {
    /// Its place among the cards that `CUDA_VISIBLE_DEVICES` leaves.
    pub(crate) index: usize,
    pub(crate) turns: Turns,
    driver: &'static Driver,
    context: CUcontext,
    copies: OnceLock<CommResult<Stream>>,
    divisions: Mutex<Vec<([DType; 2], Division)>>,
}

// SAFETY: A context may be current on any number of threads.
unsafe impl Send for Card {}
// SAFETY: As above.
unsafe impl Sync for Card {}

/// Returns how many cards `CUDA_VISIBLE_DEVICES` leaves this process, and an error if that is none.
pub fn card_count() -> CommResult<usize> {
    let mut count: c_int = 0;
    // SAFETY: It only writes the number.
    unsafe { cuda!(Driver::get()?, cuDeviceGetCount(&mut count)) }?;
    usize::try_from(count).ok().filter(|count| *count > 0).ok_or_else(|| {
        let message = "CUDA has no card to offer: check nvidia-smi and CUDA_VISIBLE_DEVICES";
        CommError::new(ErrorKind::InvalidSetting, message)
    })
}

/// Returns the index of the card that NCCL uses for the rank with this `local_rank`. Ranks take the
/// visible cards in turn.
pub fn card_for(local_rank: usize) -> CommResult<usize> {
    card_count().map(|count| local_rank % count)
}

impl Card {
    pub(crate) fn open(index: usize) -> CommResult<&'static Self> {
        static OPEN: Mutex<BTreeMap<usize, &'static Card>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock();
        if let Some(card) = open.get(&index) {
            return Ok(card);
        }
        let (driver, mut device, mut context) = (Driver::get()?, 0, std::ptr::null_mut());
        // SAFETY: Both only write their results, and check their arguments.
        unsafe {
            cuda!(driver, cuDeviceGet(&mut device, index as c_int))?;
            cuda!(driver, cuDevicePrimaryCtxRetain(&mut context, device))?;
        }
        let (turns, copies, divisions) = Default::default();
        let card = Self { index, turns, driver, context, copies, divisions };
        Ok(open.entry(index).or_insert(Box::leak(Box::new(card))))
    }

    /// The card whose memory has `address`, if any has.
    pub(crate) fn holding(address: CUdeviceptr) -> CommResult<Option<&'static Self>> {
        let attribute = CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        let (driver, mut index): (_, c_int) = (Driver::get()?, -1);
        // SAFETY: The attribute is an int, and the address is only looked up.
        let found = unsafe {
            cuda!(driver, cuPointerGetAttribute((&raw mut index).cast(), attribute, address))
        };
        found.ok().and(usize::try_from(index).ok()).map(Self::open).transpose()
    }

    /// Makes the card this thread's until the guard is dropped, which brings back the caller's own.
    pub(crate) fn enter(&self) -> CommResult<Current> {
        // SAFETY: The context is never released.
        unsafe { cuda!(self.driver, cuCtxPushCurrent_v2(self.context)) }?;
        Ok(Current { driver: self.driver, on_this_thread: PhantomData })
    }

    /// A stream for copies that belong to no communicator.
    pub(crate) fn copies(&'static self) -> CommResult<&'static Stream> {
        self.copies.get_or_init(|| Stream::new(self)).as_ref().map_err(Clone::clone)
    }
}

pub(crate) struct Current {
    driver: &'static Driver,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Current {
    fn drop(&mut self) {
        // SAFETY: It pops what `enter` pushed on this thread.
        unsafe { (self.driver.cuCtxPopCurrent_v2)(&mut std::ptr::null_mut()) };
    }
}
