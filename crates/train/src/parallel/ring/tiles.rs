//! The arithmetic of attention, one tile of queries and keys at a time, as in FlashAttention.
//!
//! Each query keeps its largest score so far, and exponentials are taken relative to that. So once it
//! has met a key that it sees, as it must, a tile that it sees nothing of has added exact zeros.

use std::iter::zip;

use burn::tensor::{Bool, Int, Tensor};

/// How many queries meet how many keys at once.
pub(super) const DEFAULT_TILE: usize = 256;

/// The score of a hidden key. It is finite, since not every GPU handles infinities.
const HIDDEN: f32 = f32::MIN / 2.0;

/// Which keys of a block a query sees, by their indices within their ranks' tokens.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sight {
    All,
    UpToOwnIndex,
    BelowOwnIndex,
}

/// One rank's keys and values, in tiles.
pub(super) struct Block {
    keys: Vec<Tensor<4>>,
    values: Vec<Tensor<4>>,
    /// How many heads of the queries each head of the keys serves. The tiles have it that often.
    repeats: usize,
    sight: Sight,
    /// The position of each key, and of the first that each query sees, if that is not 0.
    limits: Option<[Vec<Tensor<4, Int>>; 2]>,
}

impl Block {
    /// `both` has the keys and then the values along its last dimension. `queries` is their shape.
    pub(super) fn new(both: Tensor<4>, queries: [usize; 4], tile: usize, sight: Sight) -> Self {
        let ([_, heads, _, width], [batch, key_heads, tokens, widths]) = (queries, both.dims());
        let repeats = heads / key_heads;
        let repeated = [batch, key_heads, repeats, tokens, widths];
        let both: Tensor<4> = both.unsqueeze_dim::<5>(2).expand(repeated).flatten(1, 2);
        let keys = both.clone().slice_dim(3, ..width).split(tile, 2);
        let values = both.slice_dim(3, width..).split(tile, 2);
        Self { keys, values, repeats, sight, limits: None }
    }

    /// Hides the keys before each query's place in `starts`, `[batch, queries]`. The keys are every `step`-th of the
    /// sequence, from `first` on.
    pub(super) fn starting_at(
        self,
        starts: Option<&Tensor<2, Int>>,
        tile: usize,
        (first, step): (usize, usize),
    ) -> Self {
        let limits = starts.map(|starts| {
            let count: usize = self.keys.iter().map(|keys| keys.dims()[2]).sum();
            let keys =
                Tensor::<1, Int>::arange(0..count as i64, (&starts.device(), starts.dtype()))
                    * step as i64
                    + first as i64;
            [
                keys.unsqueeze::<4>().split(tile, 3),
                starts.clone().unsqueeze_dims::<4>(&[1, 3]).split(tile, 2),
            ]
        });
        Self { limits, ..self }
    }

    /// The index and the scores of each tile of keys that tile `row` of the queries has to look at.
    fn scores(&self, query: &Tensor<4>, row: usize) -> impl Iterator<Item = (usize, Tensor<4>)> {
        let columns = if self.sight == Sight::All { self.keys.len() } else { row + 1 };
        self.keys.iter().take(columns).enumerate().map(move |(column, key)| {
            let mut scores = query.clone().matmul(key.clone().transpose());
            if let Some([keys, starts]) = &self.limits {
                scores = scores
                    .mask_fill((keys[column].clone() - starts[row].clone()).lower_elem(0), HIDDEN);
            }
            if self.sight == Sight::All || column < row {
                return (column, scores);
            }
            let [.., queries, keys] = scores.dims();
            let offset = if self.sight == Sight::UpToOwnIndex { 0 } else { -1 };
            let hidden = Tensor::<2, Bool>::tril_mask([queries, keys], offset, &scores.device());
            (column, scores.mask_fill(hidden.unsqueeze(), HIDDEN))
        })
    }
}

/// This rank's queries, scaled and in tiles.
pub(super) struct Queries {
    tiles: Vec<Tensor<4>>,
    tile: usize,
    divisor: f64,
}

/// What a tile of queries has gathered so far.
#[derive(Clone)]
pub(super) struct Partial {
    largest: Tensor<4>,
    /// The sum of the exponentials.
    total: Tensor<4>,
    /// The sum of the values, each times its exponential.
    weighted: Tensor<4>,
}

impl Queries {
    pub(super) fn new(query: Tensor<4>, tile: usize) -> Self {
        let divisor = (query.dims()[3] as f64).sqrt();
        Self { tiles: (query / divisor).split(tile, 2), tile, divisor }
    }

    pub(super) fn begin(&self) -> Vec<Option<Partial>> {
        vec![None; self.tiles.len()]
    }

    pub(super) fn attend(&self, block: &Block, partials: &mut [Option<Partial>]) {
        for (row, (query, partial)) in zip(&self.tiles, partials).enumerate() {
            for (column, scores) in block.scores(query, row) {
                let mut largest = scores.clone().max_dim(3);
                if let Some(before) = partial {
                    largest = largest.max_pair(before.largest.clone());
                }
                let exponentials = (scores - largest.clone()).exp();
                let mut total = exponentials.clone().sum_dim(3);
                let mut weighted = exponentials.matmul(block.values[column].clone());
                if let Some(before) = partial.take() {
                    let decay = (before.largest - largest.clone()).exp();
                    total = total + before.total * decay.clone();
                    weighted = weighted + before.weighted * decay;
                }
                *partial = Some(Partial { largest, total, weighted });
            }
        }
    }

    /// Starts backward from the `gradient` of the output.
    pub(super) fn reverse(self, attended: Attended, gradient: Tensor<4>) -> Reverse {
        // Dividing here spares dividing each tile of exponentials.
        let gradient = gradient / attended.total;
        let mean = (gradient.clone() * attended.output).sum_dim(3);
        let [largest, gradient, mean] =
            [attended.largest, gradient, mean].map(|tensor| tensor.split(self.tile, 2));
        let sums = self.tiles.iter().map(Tensor::zeros_like).collect();
        Reverse { queries: self, largest, gradient, mean, sums }
    }
}

/// The output, with what backward needs to work out the attention weights again.
///
/// `largest + ln(total)` would be one number, but it loses the total's digits when scores are large.
pub(super) struct Attended {
    pub(super) output: Tensor<4>,
    largest: Tensor<4>,
    total: Tensor<4>,
}

impl From<Vec<Option<Partial>>> for Attended {
    fn from(partials: Vec<Option<Partial>>) -> Self {
        let joined = |field: fn(&Partial) -> &Tensor<4>| {
            Tensor::cat(partials.iter().flatten().map(field).cloned().collect(), 2)
        };
        let (largest, total) = (joined(|it| &it.largest), joined(|it| &it.total));
        Self { output: joined(|it| &it.weighted) / total.clone(), largest, total }
    }
}

/// The queries in backward. Each list has one entry for each of their tiles.
pub(super) struct Reverse {
    queries: Queries,
    largest: Vec<Tensor<4>>,
    /// The output's gradient, over the total.
    gradient: Vec<Tensor<4>>,
    /// Its product with the output, which softmax's gradient subtracts from that of every key.
    mean: Vec<Tensor<4>>,
    /// The gradient of the scaled queries so far.
    sums: Vec<Tensor<4>>,
}

impl Reverse {
    /// Returns what these queries add to the gradient of `block`, laid out as that is.
    pub(super) fn attend(&mut self, block: &Block) -> Tensor<4> {
        let zeros = |tiles: &[Tensor<4>]| tiles.iter().map(Tensor::zeros_like).collect::<Vec<_>>();
        let (mut keys, mut values) = (zeros(&block.keys), zeros(&block.values));
        let add = |sum: &mut Tensor<4>, term: Tensor<4>| *sum = term + sum.clone();
        for (row, query) in self.queries.tiles.iter().enumerate() {
            let gradient = &self.gradient[row];
            for (column, scores) in block.scores(query, row) {
                let exponentials = (scores - self.largest[row].clone()).exp();
                add(&mut values[column], exponentials.clone().transpose().matmul(gradient.clone()));
                let by_key = gradient.clone().matmul(block.values[column].clone().transpose());
                let of_scores = (by_key - self.mean[row].clone()) * exponentials;
                add(&mut self.sums[row], of_scores.clone().matmul(block.keys[column].clone()));
                add(&mut keys[column], of_scores.transpose().matmul(query.clone()));
            }
        }
        let both = Tensor::cat(vec![Tensor::cat(keys, 2), Tensor::cat(values, 2)], 3);
        if block.repeats == 1 {
            return both;
        }
        let [batch, heads, tokens, widths] = both.dims();
        let runs = both.reshape([batch, heads / block.repeats, block.repeats, tokens, widths]);
        runs.sum_dim(2).flatten(1, 2)
    }

    /// The gradient of the queries.
    pub(super) fn finish(self) -> Tensor<4> {
        Tensor::cat(self.sums, 2) / self.queries.divisor
    }
}
