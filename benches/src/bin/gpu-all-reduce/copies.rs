//! Counts the bytes that this program copies, in whatever crate. The linker sends all their calls of
//! `memcpy` and `memmove` here. A driver's own calls, which on a software adapter do the GPU's work, do
//! not come here.

use std::sync::atomic::{AtomicU64, Ordering};

static COPIED: AtomicU64 = AtomicU64::new(0);

/// The bytes so far, on a system where they are counted.
pub(crate) fn bytes_copied() -> Option<u64> {
    cfg!(target_os = "linux").then(|| COPIED.load(Ordering::Relaxed))
}

#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
mod wrappers {
    use super::*;

    /// Shorter copies are moves of values, and not of a payload.
    const MIN_LEN: usize = 4096;

    macro_rules! wrap {
        ($wrapper:ident, $real:ident) => {
            /// # Safety
            ///
            /// As for the C function of this name.
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $wrapper(to: *mut u8, from: *const u8, len: usize) -> *mut u8 {
                unsafe extern "C" {
                    fn $real(to: *mut u8, from: *const u8, len: usize) -> *mut u8;
                }
                if len >= MIN_LEN {
                    count(len);
                }
                // SAFETY: the linker binds this to the C function, whose contract the caller keeps.
                unsafe { $real(to, from, len) }
            }
        };
    }

    wrap!(__wrap_memcpy, __real_memcpy);
    wrap!(__wrap_memmove, __real_memmove);

    fn count(len: usize) {
        COPIED.fetch_add(len as u64, Ordering::Relaxed);
    }
}
