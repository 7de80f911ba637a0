use crate::placement::Region;

/// Where a parameter lies in [`Pretrained`](super::Pretrained) weights, or is to lie in an
/// [`Export`](crate::checkpoint::Export).
#[derive(Clone, Debug)]
pub struct Source {
    pub(in crate::checkpoint) name: Option<String>,
    /// A dimension, an index and a count.
    pub(in crate::checkpoint) parts: Vec<[usize; 3]>,
    pub(in crate::checkpoint) is_transposed: bool,
}

impl Source {
    /// The tensor of this name.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..Self::skip() }
    }

    /// Nowhere: the parameter keeps its initial value, as a new head does in fine-tuning. One that
    /// is tied to a loaded parameter gets the values of that.
    pub fn skip() -> Self {
        Self { name: None, parts: Vec::new(), is_transposed: false }
    }

    /// Part `index` of `count` equal ones along the stored tensor's `dim`, such as the keys of a
    /// fused query, key and value.
    #[must_use]
    pub fn part(mut self, dim: usize, index: usize, count: usize) -> Self {
        self.parts.push([dim, index, count]);
        self
    }

    /// The file has the transpose of the matrix that Burn would store, as for PyTorch's `Linear`.
    #[must_use]
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    /// The whole parameter's region in a stored tensor of this `shape`.
    pub(in crate::checkpoint) fn within(&self, shape: &[usize]) -> Option<Region> {
        let all = (!self.is_transposed || shape.len() == 2).then(|| Region::all(shape))?;
        self.parts.iter().try_fold(all, |region, &[dim, index, count]| {
            let fits = index < count && region.shape.get(dim)?.is_multiple_of(count);
            fits.then(|| region.split(dim, index, count))
        })
    }
}
