use std::fmt::{self, Display};
use std::time::Duration;

/// How a rank went. It is shown as what follows the rank's name in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It said goodbye.
    Left,
    /// Its connection closed with no goodbye.
    Died,
    /// Nothing came from it for this long, the heartbeat timeout.
    Silent(Duration),
    /// It gave up on this rank, and may well be alive.
    Expelled {
        /// How long it had heard nothing.
        silence: Duration,
        /// Whether this rank knows that it was itself not running meanwhile.
        stopped: bool,
    },
    /// It or this rank found a link between them broken.
    Severed,
    /// It found no quorum, and takes no more part.
    Resigned,
}

impl Departure {
    /// Whether the rank at fault is the one that saw this departure.
    pub fn is_own_fault(self) -> bool {
        matches!(self, Self::Expelled { stopped: true, .. })
    }

    /// Says what `witness` saw of `peer`, in words that hold on any rank.
    pub fn describe(self, peer: impl Display, witness: impl Display) -> String {
        const SETTING: &str = "BURNRING_HEARTBEAT_TIMEOUT sets that time";
        match self {
            Self::Left | Self::Died | Self::Resigned => format!("{peer} {self}"),
            Self::Silent(_) => format!("{peer} {self} from {witness}"),
            Self::Expelled { silence, stopped: true } => {
                format!("{witness} was stopped for {silence:?}, so {peer} gave up on it; {SETTING}")
            }
            Self::Expelled { silence, stopped: false } => {
                format!("{peer} was cut off from {witness} for {silence:?}; {SETTING}")
            }
            Self::Severed => format!("{peer} is cut off from {witness}"),
        }
    }
}

impl Display for Departure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left => f.write_str("left the job"),
            Self::Died => f.write_str("died"),
            Self::Silent(time) => write!(f, "was silent for {time:?}, so it is frozen or cut off"),
            Self::Expelled { stopped: true, .. } => f.write_str("gave up on this stopped rank"),
            Self::Expelled { .. } | Self::Severed => f.write_str("is cut off"),
            Self::Resigned => f.write_str("found no quorum and withdrew"),
        }
    }
}
