//! Copies of payloads, through the cache or past it.
#![allow(unsafe_code)]

/// Whether [`streamed`] does anything that [`cached`] does not.
pub const CAN_STREAM: bool = cfg!(target_arch = "x86_64");

/// Like `copy_from_slice`, at full speed wherever the slices lie.
///
/// glibc copies more than 2 KiB with `rep movsb`, which is the fastest way to write lines that another
/// core has read. But AMD's Zen 3 runs it 15 times as slowly if the target lies under 32 bytes further
/// into its page than the source. A long `Vec` lies 16 bytes into its page, and shared memory at the start.
#[inline]
pub fn cached(into: &mut [u8], from: &[u8]) {
    let distance = into.as_ptr().addr().wrapping_sub(from.as_ptr().addr()) % (4 << 10);
    match distance {
        1..32 => in_short_pieces(into, from),
        _ => into.copy_from_slice(from),
    }
}

fn in_short_pieces(into: &mut [u8], from: &[u8]) {
    const PIECE_LEN: usize = 2 << 10;
    assert_eq!(into.len(), from.len());
    let pieces = into.chunks_mut(PIECE_LEN).zip(from.chunks(PIECE_LEN));
    pieces.for_each(|(into, from)| into.copy_from_slice(from));
}

/// Like `copy_from_slice`, straight to main memory, without first fetching the lines of `into`.
#[cfg(target_arch = "x86_64")]
pub fn streamed(into: &mut [u8], from: &[u8]) {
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

#[cfg(not(target_arch = "x86_64"))]
pub use cached as streamed;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_is_copied_between_any_alignments() {
        let source = Vec::from_iter((0..8300).map(|index| (index % 251) as u8 + 1));
        let places = (0..17).flat_map(|to| [(to, 0), (to, 5)]);
        let copies = [cached, in_short_pieces, streamed];
        for (copy, (to, from)) in places.flat_map(|at| copies.map(|copy| (copy, at))) {
            for len in (0..100).chain([2048, 2049, 4096, 8193]) {
                let (mut copied, mut expected) = ([0; 8300], [0; 8300]);
                copy(&mut copied[to..][..len], &source[from..][..len]);
                expected[to..][..len].copy_from_slice(&source[from..][..len]);
                assert_eq!(copied, expected);
            }
        }
    }
}
