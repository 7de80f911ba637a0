//! Counts the bytes that this program copies, in whatever crate. The linker sends all their calls of
//! `memcpy` and `memmove` here. A driver's own calls, which on a software adapter do the GPU's work, do
//! not come here.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

pub(crate) const ARE_COUNTED: bool = cfg!(target_os = "linux");

static COPIED: AtomicU64 = AtomicU64::new(0);
static RINGS: OnceLock<Vec<Range<usize>>> = OnceLock::new();

/// Stops counting copies into the rings of the groups that exist by now. A link decides from moment
/// to moment whether to make those with `memcpy`, so no two counts of them would agree.
pub(crate) fn leave_out_rings() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let rings = maps.lines().filter(|line| line.contains("memfd:burnring-rings"));
    RINGS.get_or_init(|| rings.filter_map(range).collect());
}

pub(crate) fn bytes_copied() -> u64 {
    COPIED.load(Ordering::Relaxed)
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
                    count(to.addr(), len);
                }
                // SAFETY: the linker binds this to the C function, whose contract the caller keeps.
                unsafe { $real(to, from, len) }
            }
        };
    }

    wrap!(__wrap_memcpy, __real_memcpy);
    wrap!(__wrap_memmove, __real_memmove);

    fn count(to: usize, len: usize) {
        if !RINGS.get().is_some_and(|rings| rings.iter().any(|ring| ring.contains(&to))) {
            COPIED.fetch_add(len as u64, Ordering::Relaxed);
        }
    }
}
