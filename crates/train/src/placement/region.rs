use std::fmt;
use std::iter::zip;
use std::ops::Range;

use serde::{Deserialize, Serialize};

/// A box within a tensor: one range along each dimension. It may be empty.
///
/// ```
/// # use burnring_train::parallel::Region;
/// let columns = Region::all(&[4, 10]).split(1, 2, 3);
/// assert_eq!((columns.start(), columns.shape()), (&[0, 7][..], &[4, 3][..]));
/// ```
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Region {
    pub(crate) whole: Vec<usize>,
    pub(crate) start: Vec<usize>,
    pub(crate) shape: Vec<usize>,
}

/// Sends a region to another rank. `Region` itself has no `Deserialize`, with which a user could
/// make one that lies outside its whole.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Region")]
pub(super) struct SentRegion {
    whole: Vec<usize>,
    start: Vec<usize>,
    shape: Vec<usize>,
}

impl Region {
    /// All of a tensor of this shape.
    pub fn all(whole: &[usize]) -> Self {
        Self { whole: whole.to_vec(), start: vec![0; whole.len()], shape: whole.to_vec() }
    }

    /// Keeps `range` along `dim`, counted from this region's own start.
    ///
    /// # Panics
    ///
    /// If the region has no such dimension or range.
    #[must_use]
    #[track_caller]
    pub fn narrow(&self, dim: usize, range: Range<usize>) -> Self {
        let fits = self.shape.get(dim).is_some_and(|&len| range.end <= len);
        assert!(fits && range.start <= range.end, "{self} has no {range:?} along dimension {dim}");
        let mut narrowed = self.clone();
        narrowed.start[dim] += range.start;
        narrowed.shape[dim] = range.len();
        narrowed
    }

    /// Keeps part `index` of `count` along `dim`. The first `len % count` parts are one longer, as
    /// in `reduce_scatter`.
    ///
    /// # Panics
    ///
    /// If the region has no such dimension, or `index` is not below `count`.
    #[must_use]
    #[track_caller]
    pub fn split(&self, dim: usize, index: usize, count: usize) -> Self {
        assert!(index < count, "there is no part {index} of {count}");
        let len = self.shape.get(dim).copied().unwrap_or(0);
        let start_of = |index: usize| index * (len / count) + index.min(len % count);
        self.narrow(dim, start_of(index)..start_of(index + 1))
    }

    /// The shape of the whole tensor.
    pub fn whole(&self) -> &[usize] {
        &self.whole
    }

    /// The index in the whole tensor of the region's first value.
    pub fn start(&self) -> &[usize] {
        &self.start
    }

    /// The region's own shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn len(&self) -> usize {
        self.shape.iter().product()
    }

    pub(crate) fn is_all(&self) -> bool {
        self.shape == self.whole
    }

    pub(crate) fn ranges(&self) -> Vec<Range<usize>> {
        zip(&self.start, &self.shape).map(|(start, len)| *start..start + len).collect()
    }

    /// Where this region lies in the whole of `outer`, given that its own whole is `outer`.
    pub(crate) fn inside(&self, outer: &Self) -> Self {
        let start = zip(&outer.start, &self.start).map(|(outer, own)| outer + own).collect();
        Self { whole: outer.whole.clone(), start, shape: self.shape.clone() }
    }

    /// The values that two regions of one tensor share, if there are any.
    pub(crate) fn overlap(&self, other: &Self) -> Option<Self> {
        let shared = |(a, b): (Range<usize>, Range<usize>)| {
            let start = a.start.max(b.start);
            (start, a.end.min(b.end).saturating_sub(start))
        };
        let (start, shape) = zip(self.ranges(), other.ranges()).map(shared).unzip();
        Some(Self { whole: self.whole.clone(), start, shape }).filter(|shared| shared.len() > 0)
    }
}

impl fmt::Display for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_all() {
            write!(f, "{:?} of ", self.ranges())?;
        }
        write!(f, "{:?}", self.whole)
    }
}
