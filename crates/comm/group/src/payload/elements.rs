//! Slices of elements as bytes.
#![allow(unsafe_code)]

use std::any::TypeId;

use burn_std::{Element, bf16, f16};

pub(crate) fn bytes_of<E: Element>(values: &[E]) -> &[u8] {
    bytemuck::cast_slice(values)
}

/// Lets `write` put any bytes into `values`. An element that it leaves invalid, such as a `bool` of
/// 7 from a faulty peer, becomes zero.
#[inline]
pub(crate) fn with_bytes_of<E: Element, R>(
    values: &mut [E],
    write: impl FnOnce(&mut [u8]) -> R,
) -> R {
    // SAFETY: `Element` includes `NoUninit`, so all these bytes are initialised. `values` stays
    // borrowed until the guard has made each element valid again, on unwinding too.
    let bytes =
        unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) };
    let guard = Repair { bytes, repair: repair::<E> };
    write(guard.bytes)
}

struct Repair<'a> {
    bytes: &'a mut [u8],
    repair: fn(&mut [u8]),
}

impl Drop for Repair<'_> {
    #[inline]
    fn drop(&mut self) {
        (self.repair)(self.bytes);
    }
}

/// `Element` includes `Zeroable`, so zeros are valid.
fn repair<E: Element>(bytes: &mut [u8]) {
    macro_rules! is_one_of {
        ($($number:ty),*) => { $(TypeId::of::<E>() == TypeId::of::<$number>())||* };
    }
    if is_one_of!(f32, f64, f16, bf16, i8, i16, i32, i64, u8, u16, u32, u64) {
        return;
    }
    for element in bytes.chunks_exact_mut(size_of::<E>().max(1)) {
        if bytemuck::checked::try_pod_read_unaligned::<E>(element).is_err() {
            element.fill(0);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_bool_is_never_left_invalid() {
        let mut flags = [true; 3];
        super::with_bytes_of(&mut flags, |bytes| bytes.copy_from_slice(&[1, 7, 0]));
        assert_eq!(super::bytes_of(&flags), [1, 0, 0]);
    }
}
