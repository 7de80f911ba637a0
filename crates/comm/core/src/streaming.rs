//! Copies that go to main memory, past the cache.
#![allow(unsafe_code)]

/// Whether [`copy`] does anything that a plain copy does not.
pub const IS_SUPPORTED: bool = cfg!(target_arch = "x86_64");

/// Like `copy_from_slice`, without first fetching the lines of `into`.
#[cfg(target_arch = "x86_64")]
pub fn copy(into: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};

    // SAFETY: any 16 bytes are a vector, and any vector is 16 bytes.
    let (before, vectors, after) = unsafe { into.align_to_mut::<__m128i>() };
    let (first, from) = from.split_at(before.len());
    let (from, last) = from.split_at(size_of_val(vectors));
    before.copy_from_slice(first);
    after.copy_from_slice(last);
    // SAFETY: every x86-64 processor has SSE2. Each load is of 16 bytes of `from`, and each store to an
    // aligned vector. The fence orders the stores before whatever this thread does next.
    unsafe {
        for (vector, bytes) in vectors.iter_mut().zip(from.as_chunks::<16>().0) {
            _mm_stream_si128(vector, _mm_loadu_si128(bytes.as_ptr().cast()));
        }
        _mm_sfence();
    }
}

/// A plain copy.
#[cfg(not(target_arch = "x86_64"))]
pub fn copy(into: &mut [u8], from: &[u8]) {
    into.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_any_length_between_any_alignments() {
        let source = Vec::from_iter((0..200).map(|index| index as u8 + 1));
        for (to, from) in (0..17).flat_map(|to| [(to, 0), (to, 5)]) {
            for len in 0..100 {
                let (mut streamed, mut expected) = ([0; 200], [0; 200]);
                copy(&mut streamed[to..][..len], &source[from..][..len]);
                expected[to..][..len].copy_from_slice(&source[from..][..len]);
                assert_eq!(streamed, expected);
            }
        }
    }
}
