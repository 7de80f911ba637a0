//! Finds a region's bytes in a row-major tensor.

use std::iter::zip;
use std::ops::Range;

use crate::placement::Region;

/// The byte ranges of `region` in its whole, in order and as long as they can be.
pub(crate) fn runs(region: &Region, value_size: usize) -> impl Iterator<Item = Range<usize>> {
    runs_from(region, last_cut(region), value_size)
}

/// Copies the values that two regions of one tensor share.
pub(crate) fn copy(from: (&Region, &[u8]), to: (&Region, &mut [u8]), value_size: usize) {
    let Some(shared) = from.0.overlap(to.0) else { return };
    let [source, target] = [from.0, to.0].map(|outer| Region {
        whole: outer.shape.clone(),
        start: zip(&shared.start, &outer.start).map(|(own, outer)| own - outer).collect(),
        shape: shared.shape.clone(),
    });
    let dim = last_cut(&source).max(last_cut(&target));
    let pairs = zip(runs_from(&source, dim, value_size), runs_from(&target, dim, value_size));
    pairs.for_each(|(source, target)| to.1[target].copy_from_slice(&from.1[source]));
}

/// The transpose of a matrix with this many `columns`.
pub(crate) fn transposed(matrix: &[u8], columns: usize, value_size: usize) -> Vec<u8> {
    let mut result = Vec::with_capacity(matrix.len());
    for column in 0..columns {
        for row in matrix.chunks_exact(columns * value_size) {
            result.extend_from_slice(&row[column * value_size..][..value_size]);
        }
    }
    result
}

fn last_cut(region: &Region) -> usize {
    zip(&region.shape, &region.whole).rposition(|(own, whole)| own != whole).unwrap_or(0)
}

/// One run for each index before `dim`. The region must be uncut after `dim`.
fn runs_from(region: &Region, dim: usize, value_size: usize) -> impl Iterator<Item = Range<usize>> {
    let (outer, inner) = region.shape.split_at(dim);
    let count = if region.len() == 0 { 0 } else { outer.iter().product() };
    (0..count).map(move |mut run: usize| {
        let (mut start, mut stride) = (0, value_size);
        for at in (0..region.shape.len()).rev() {
            let len = if at < dim { region.shape[at] } else { 1 };
            start += (region.start[at] + run % len) * stride;
            run /= len;
            stride *= region.whole[at];
        }
        start..start + inner.iter().product::<usize>() * value_size
    })
}
