//! Each collective's buffers, call, right result and bus bandwidth.

use std::fmt;
use std::str::FromStr;

use burn_std::Element;
use burnring_core::{CommError, CommResult, ErrorKind, Rank, ReduceOp, WorldSize};
use burnring_group::ProcessGroup;
use serde::Serialize;

use crate::timing::round_trip;

const ROOT: Rank = 0;

/// An operation that can be benchmarked. Where there is a root, it is rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Collective {
    /// `all_reduce_in_place`.
    AllReduce,
    /// `all_gather_into`.
    AllGather,
    /// `reduce_scatter_into`.
    ReduceScatter,
    /// `all_to_all_into`.
    AllToAll,
    /// `broadcast_in_place`.
    Broadcast,
    /// `reduce_in_place`.
    Reduce,
    /// `gather_into`.
    Gather,
    /// `scatter_into`.
    Scatter,
    /// `send_slice` and `recv_slice` between ranks 0 and 1, 2 and 3, and so on. The time is one way.
    PingPong,
    /// `barrier`, which has no size.
    Barrier,
}

use Collective::*;

impl Collective {
    /// Every operation.
    pub const ALL: &[Self] = &[
        AllReduce,
        AllGather,
        ReduceScatter,
        AllToAll,
        Broadcast,
        Reduce,
        Gather,
        Scatter,
        PingPong,
        Barrier,
    ];

    fn name(self) -> &'static str {
        match self {
            AllReduce => "all-reduce",
            AllGather => "all-gather",
            ReduceScatter => "reduce-scatter",
            AllToAll => "all-to-all",
            Broadcast => "broadcast",
            Reduce => "reduce",
            Gather => "gather",
            Scatter => "scatter",
            PingPong => "ping-pong",
            Barrier => "barrier",
        }
    }

    /// The nearest number of elements that this can be called with.
    pub(super) fn fit(self, count: usize, world_size: WorldSize) -> usize {
        match self {
            AllReduce | Broadcast | Reduce | PingPong => count.max(1),
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => {
                (count / world_size).max(1) * world_size
            }
            Barrier => 0,
        }
    }

    /// How many times its size the busiest link must carry, by the rules of nccl-tests.
    pub(super) fn bus_factor(self, world_size: WorldSize) -> f64 {
        let others = (world_size - 1) as f64 / world_size as f64;
        match self {
            AllReduce => 2.0 * others,
            AllGather | ReduceScatter | AllToAll | Gather | Scatter => others,
            Broadcast | Reduce | PingPong | Barrier => 1.0,
        }
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads `all-reduce`, `all_reduce` and `AllReduce` alike.
impl FromStr for Collective {
    type Err = CommError;

    fn from_str(text: &str) -> CommResult<Self> {
        let letters = |name: &str| name.trim().to_ascii_lowercase().replace(['-', '_'], "");
        Self::ALL.iter().copied().find(|one| letters(one.name()) == letters(text)).ok_or_else(
            || {
                let names: Vec<_> = Self::ALL.iter().map(|one| one.name()).collect();
                let message =
                    format!("{text:?} is not a collective: use one of {}", names.join(", "));
                CommError::new(ErrorKind::InvalidSetting, message)
            },
        )
    }
}

/// One rank's part in one line of the report.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Case {
    pub(super) collective: Collective,
    pub(super) op: ReduceOp,
    /// The elements in the largest buffer.
    pub(super) count: usize,
    pub(super) rank: Rank,
    pub(super) world_size: WorldSize,
}

/// A stretch of a right result: `len` elements from `offset` in the input of a rank, or with no
/// rank, in the reduction of all inputs.
pub(super) struct Stretch {
    pub(super) from: Option<Rank>,
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl Case {
    pub(super) fn is_in_place(&self) -> bool {
        matches!(self.collective, AllReduce | Broadcast | Reduce)
    }

    pub(super) fn reduces(&self) -> bool {
        matches!(self.collective, AllReduce | ReduceScatter | Reduce)
    }

    pub(super) fn input_len(&self) -> usize {
        match self.collective {
            AllGather | Gather => self.count / self.world_size,
            Scatter if self.rank != ROOT => 0,
            _ => self.count,
        }
    }

    pub(super) fn output_len(&self) -> usize {
        if self.is_in_place() { 0 } else { self.result().iter().map(|stretch| stretch.len).sum() }
    }

    pub(super) fn call<E: Element>(
        &self,
        group: &ProcessGroup,
        input: &mut [E],
        output: &mut [E],
    ) -> CommResult<()> {
        match self.collective {
            AllReduce => group.all_reduce_in_place(input, self.op),
            AllGather => group.all_gather_into(input, output),
            ReduceScatter => group.reduce_scatter_into(input, output, self.op),
            AllToAll => group.all_to_all_into(input, output),
            Broadcast => group.broadcast_in_place(input, ROOT),
            Reduce => group.reduce_in_place(input, self.op, ROOT),
            Gather => group.gather_into(input, output, ROOT),
            Scatter => group.scatter_into(input, output, ROOT),
            PingPong => {
                self.partner().map_or(Ok(()), |peer| round_trip(group, peer, input, output))
            }
            Barrier => group.barrier(),
        }
    }

    /// What this rank must hold after a call.
    pub(super) fn result(&self) -> Vec<Stretch> {
        let block = self.count / self.world_size;
        let whole = |from| Stretch { from, offset: 0, len: self.count };
        let part = |from, index| Stretch { from, offset: index * block, len: block };
        let ranks = (0..self.world_size).map(Some);
        match self.collective {
            Reduce | Gather if self.rank != ROOT => Vec::new(),
            AllReduce | Reduce => vec![whole(None)],
            AllGather | Gather => ranks.map(|from| part(from, 0)).collect(),
            ReduceScatter => vec![part(None, self.rank)],
            AllToAll => ranks.map(|from| part(from, self.rank)).collect(),
            Broadcast => vec![whole(Some(ROOT))],
            Scatter => vec![part(Some(ROOT), self.rank)],
            PingPong => self.partner().map(|peer| whole(Some(peer))).into_iter().collect(),
            Barrier => Vec::new(),
        }
    }

    fn partner(&self) -> Option<Rank> {
        Some(self.rank ^ 1).filter(|&peer| peer < self.world_size)
    }
}
