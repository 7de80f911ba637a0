//! Cutting buffers into one block for each rank.

use burnring_core::WorldSize;
use smallvec::SmallVec;

/// One item for each rank, which in a small group needs no allocation.
pub(crate) type PerRank<T> = SmallVec<[T; 8]>;

/// Shares out `total`, with one more for each of the first `total % size` ranks.
pub(crate) fn even_shares(total: usize, size: WorldSize) -> impl Iterator<Item = usize> + Clone {
    (0..size).map(move |rank| total / size + usize::from(rank < total % size))
}

/// `lens` add up to no more than `bytes` has.
pub(crate) fn split(mut bytes: &[u8], lens: impl IntoIterator<Item = usize>) -> PerRank<&[u8]> {
    lens.into_iter().map(|len| bytes.split_off(..len).unwrap_or_default()).collect()
}

/// `lens` add up to no more than `bytes` has.
pub(crate) fn split_mut(
    mut bytes: &mut [u8],
    lens: impl IntoIterator<Item = usize>,
) -> PerRank<&mut [u8]> {
    lens.into_iter().map(|len| bytes.split_off_mut(..len).unwrap_or_default()).collect()
}
