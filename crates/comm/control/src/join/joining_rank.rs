use std::fmt;
use std::io::{ErrorKind, IoSlice};

use burnring_core::Link;
use parking_lot::Mutex;

use super::protocol::{Invitation, Message};
use crate::frame;

/// A newcomer that has answered this rank's call. Dropping it makes it ask again.
///
/// No method blocks. The little that is written fits any socket's buffer, and a write that fails
/// shows as a newcomer that has left.
pub struct JoiningRank(pub(super) Mutex<Box<dyn Link>>);

impl JoiningRank {
    /// Sends it to meet the members.
    pub fn invite(&self, invitation: Invitation) {
        let _ = self.0.lock().send(&[IoSlice::new(&frame::encode(&Message::Invited(invitation)))]);
    }

    /// Whether it has died or given up.
    pub fn has_left(&self) -> bool {
        !self.0.lock().peek(1).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    }

    /// Tells it that the members have agreed to go on with it.
    pub fn admit(self) {
        let _ = self.0.lock().send(&[IoSlice::new(&[1])]);
    }
}

impl fmt::Debug for JoiningRank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JoiningRank(..)")
    }
}
