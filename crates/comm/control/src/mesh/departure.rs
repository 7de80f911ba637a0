use std::fmt::{self, Display};
use std::time::Duration;

/// How a rank went. It is shown as what follows the rank's name in a sentence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    /// It said goodbye.
    Left,
    /// Its Unix socket closed with no goodbye, which only its exit can cause.
    Died,
    /// Its TCP connection closed with no goodbye, and could not be resumed. A firewall can do that
    /// too, so it may be alive.
    Disconnected,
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

    /// Whether the rank is known to take no more part, in this group or in any successor of it.
    pub fn is_exit(self) -> bool {
        matches!(self, Self::Left | Self::Died)
    }

    /// Says what `witness` saw of `peer`, in words that hold on any rank.
    pub fn describe(self, peer: impl Display, witness: impl Display) -> String {
        const SETTING: &str = "BURNRING_HEARTBEAT_TIMEOUT sets that time";
        match self {
            Self::Left | Self::Died | Self::Resigned => format!("{peer} {self}"),
            Self::Disconnected => format!("{peer} died, or its connection to {witness} was reset"),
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
            Self::Disconnected => f.write_str("died, or its connection was reset"),
            Self::Silent(time) => write!(f, "was silent for {time:?}, so it is frozen or cut off"),
            Self::Expelled { stopped: true, .. } => f.write_str("gave up on this stopped rank"),
            Self::Expelled { .. } | Self::Severed => f.write_str("is cut off"),
            Self::Resigned => f.write_str("found no quorum and withdrew"),
        }
    }
}
