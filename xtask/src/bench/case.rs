//! What can be measured.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

use super::name_of;

pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) struct Case {
    pub(super) link: Link,
    pub(super) ranks: usize,
    pub(super) collective: Collective,
    /// The size of a rank's largest buffer, before [`Case::count`] rounds it.
    pub(super) bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Link {
    /// Shared memory
    Shm,
    /// TCP over loopback
    Tcp,
    /// TCP between network namespaces, each with 1 Gbit/s in and out
    Gigabit,
}

/// In the order of `enum collective` in harness.h, up to `Barrier`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Collective {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Gather,
    Scatter,
    Barrier,
    /// The CPU use of ranks that wait in an all-reduce for a late one
    LatePeer,
}

use Collective::*;

impl Case {
    /// The f32 elements in the largest buffer: at least one, or one for each rank that gets a share.
    pub(super) fn count(&self) -> usize {
        let count = self.bytes / size_of::<f32>();
        match self.collective {
            AllReduce | Broadcast | Reduce | LatePeer => count.max(1),
            Barrier => 0,
            _ => (count / self.ranks).max(1) * self.ranks,
        }
    }

    /// The calls between two readings of the clock. The ranks meet before each batch, and a root
    /// must not run ahead of the others.
    pub(super) fn calls_per_batch(&self) -> usize {
        match self.collective {
            Broadcast | Reduce | Gather | Scatter | LatePeer => 1,
            _ if self.is_long() => 1,
            _ if self.bytes > 4 * KIB => 4,
            _ => 16,
        }
    }

    /// Whether a single call takes milliseconds.
    pub(super) fn is_long(&self) -> bool {
        self.bytes > if self.link == Link::Gigabit { 64 * KIB } else { MIB }
    }

    /// The case on which settings are tried: this one, unless that would take too long.
    pub(super) fn for_trials(self) -> Self {
        let largest = match (self.link, self.ranks) {
            (Link::Shm | Link::Tcp, ..=4) => 16 * MIB,
            _ => 4 * MIB,
        };
        Self { bytes: self.bytes.min(largest), ..self }
    }

    pub(super) fn is_about_waiting(&self) -> bool {
        self.collective == LatePeer
    }
}

impl Collective {
    pub(super) fn has_size(self) -> bool {
        !matches!(self, Barrier | LatePeer)
    }

    pub(super) fn number_in_harness(self) -> u8 {
        (if self == LatePeer { AllReduce } else { self }) as u8
    }
}

impl Link {
    pub(super) const GIGABIT_BITS_PER_SECOND: u64 = 1_000_000_000;
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.collective)?;
        if self.collective.has_size() {
            write!(f, " of {}", size_name(self.bytes))?;
        }
        write!(f, " on {} ranks over {}", self.ranks, self.link)
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Shm => "shared memory",
            Self::Tcp => "loopback TCP",
            Self::Gigabit => "1 Gbit/s",
        })
    }
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&name_of(self))
    }
}

pub(super) fn size_name(bytes: usize) -> String {
    let units = [(MIB, "MiB"), (KIB, "KiB")];
    match units.into_iter().find(|&(unit, _)| bytes > 0 && bytes.is_multiple_of(unit)) {
        Some((unit, name)) => format!("{} {name}", bytes / unit),
        None => format!("{bytes} B"),
    }
}
