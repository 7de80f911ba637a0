//! Cutting buffers into one block for each rank.

use burnring_core::WorldSize;
use smallvec::SmallVec;

/// One item for each rank, which in a small group needs no allocation.
type PerRank<T> = SmallVec<[T; 8]>;

/// Shares out `total`, with one more for each of the first `total % size` ranks.
pub(crate) fn even_shares(total: usize, size: WorldSize) -> impl Iterator<Item = usize> + Clone {
    (0..size).map(move |rank| total / size + usize::from(rank < total % size))
}

/// How many elements each rank has of a slice.
#[derive(Clone, Copy)]
pub(crate) enum Counts<'a> {
    Equal { each: usize, ranks: WorldSize },
    Listed(&'a [usize]),
}

impl Counts<'_> {
    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = usize> {
        let (listed, each, ranks) = match self {
            Self::Equal { each, ranks } => (&[][..], each, ranks),
            Self::Listed(counts) => (counts, 0, counts.len()),
        };
        (0..ranks).map(move |rank| listed.get(rank).copied().unwrap_or(each))
    }

    /// `None` if it overflows.
    #[inline]
    pub(crate) fn total(self) -> Option<usize> {
        self.iter().try_fold(0, usize::checked_add)
    }
}

/// `lens` add up to no more than `bytes` has.
#[inline(always)]
pub(crate) fn split(mut bytes: &[u8], lens: impl IntoIterator<Item = usize>) -> PerRank<&[u8]> {
    per_rank(lens.into_iter().map(|len| bytes.split_off(..len).unwrap_or_default()))
}

/// `lens` add up to no more than `bytes` has.
#[inline(always)]
pub(crate) fn split_mut(
    mut bytes: &mut [u8],
    lens: impl IntoIterator<Item = usize>,
) -> PerRank<&mut [u8]> {
    per_rank(lens.into_iter().map(|len| bytes.split_off_mut(..len).unwrap_or_default()))
}

/// `collect` is not inlined, and copies the whole list once more.
#[inline(always)]
fn per_rank<T>(items: impl Iterator<Item = T>) -> PerRank<T> {
    let mut list = PerRank::new();
    items.for_each(|item| list.push(item));
    list
}
