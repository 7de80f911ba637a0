use serde::{Deserialize, Serialize};

/// How good a checkpoint is, such as by its validation loss. See
/// [`Checkpoints::save_with_metric`](crate::checkpoint::Checkpoints::save_with_metric).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    /// A value of which the lowest is the best.
    Min(f64),
    /// A value of which the highest is the best.
    Max(f64),
}

impl Metric {
    /// The value itself.
    pub fn value(self) -> f64 {
        let (Self::Min(value) | Self::Max(value)) = self;
        value
    }

    /// For each of `metrics`, which have the newest first, how many of the others are better. Of equal ones the
    /// older is, and values of the two kinds are not compared.
    pub(crate) fn ranking(metrics: &[Option<Self>]) -> Vec<Option<usize>> {
        let beats = |(at, other): (usize, &Option<Self>), own: (usize, Self)| match (*other, own.1)
        {
            (Some(Self::Min(a)), Self::Min(b)) | (Some(Self::Max(b)), Self::Max(a)) => {
                a < b || (a == b && at > own.0)
            }
            _ => false,
        };
        let rank = |(at, own): (usize, &Option<Self>)| {
            own.map(|own| {
                metrics.iter().enumerate().filter(|&other| beats(other, (at, own))).count()
            })
        };
        metrics.iter().enumerate().map(rank).collect()
    }
}
