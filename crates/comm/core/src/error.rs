use std::fmt;
use std::sync::Arc;

use burnring_ir::TensorError;
use serde::{Deserialize, Serialize};

use crate::Rank;

/// The result of anything that involves other ranks.
pub type CommResult<T> = Result<T, CommError>;

/// A failure to communicate. Its text says what was attempted, what went wrong and what to do next.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct CommError(Arc<Details>);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Details {
    kind: ErrorKind,
    message: String,
    ranks: Vec<Rank>,
    tensor_error: Option<TensorError>,
}

/// The kinds of [`CommError`] that a program may want to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an environment variable is missing or has a value that cannot be used.
    InvalidSetting,
    /// The ranks could not meet or connect.
    Startup,
    /// The call makes no sense, such as a root outside the group. The group is still usable.
    InvalidCall,
    /// The ranks made different calls. The group is still usable.
    Mismatch,
    /// An input was `Errored`: see [`CommError::tensor_error`]. The group is still usable.
    ErroredInput,
    /// A rank died, froze or left.
    RankLost,
    /// A living rank did not answer in time.
    Timeout,
    /// A stated limit was passed, or memory could not be had.
    Limit,
    /// A peer sent bytes that the protocol does not allow.
    Protocol,
    /// A backend, a transport or a device failed.
    Backend,
    /// The group was aborted.
    Aborted,
    /// This rank is not among those that may go on after a failure, or they are too few.
    NoQuorum,
    /// A file could not be read or written, or is damaged.
    Storage,
}

impl CommError {
    /// Creates an error. `message` is one line that starts in lower case.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        let message = message.to_string();
        Self(Arc::new(Details { kind, message, ranks: Vec::new(), tensor_error: None }))
    }

    /// Records the ranks that the error is about.
    #[must_use]
    pub fn about(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        Arc::make_mut(&mut self.0).ranks = ranks.into_iter().collect();
        self
    }

    /// Puts what was being attempted in front of the message.
    #[must_use]
    pub fn context(mut self, attempt: impl fmt::Display) -> Self {
        let details = Arc::make_mut(&mut self.0);
        details.message = format!("{attempt}: {}", details.message);
        self
    }

    /// Which kind of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The ranks that the error is about: those that are lost, late, missing or in disagreement.
    /// They are numbered as in the group that returned the error.
    pub fn ranks(&self) -> &[Rank] {
        &self.0.ranks
    }

    /// The root cause, for an error of kind [`ErrorKind::ErroredInput`].
    pub fn tensor_error(&self) -> Option<&TensorError> {
        self.0.tensor_error.as_ref()
    }
}

impl From<TensorError> for CommError {
    fn from(error: TensorError) -> Self {
        Self(Arc::new(Details {
            kind: ErrorKind::ErroredInput,
            message: error.to_string(),
            ranks: Vec::new(),
            tensor_error: Some(error),
        }))
    }
}

impl fmt::Display for CommError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// One readable line, because this is what `unwrap` and a `main` that returns the error print.
impl fmt::Debug for CommError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for CommError {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.tensor_error().map(|error| error as _)
    }
}

/// Shows ranks the way messages name them: `rank 2`, or `ranks 0-3, 7`.
#[derive(Clone, Copy, Debug)]
pub struct RankList<'a>(pub &'a [Rank]);

impl fmt::Display for RankList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = match self.0.len() {
            0 => return f.write_str("no rank"),
            1 => "rank ",
            _ => "ranks ",
        };
        for run in self.0.chunk_by(|a, b| a.checked_add(1) == Some(*b)) {
            write!(f, "{separator}{}", run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
            separator = ", ";
        }
        Ok(())
    }
}

/// Tells the user of something that did not stop the job but should not pass unseen.
///
/// The warning goes through `tracing`, or to standard error where the program set no subscriber.
pub fn warn(message: impl fmt::Display) {
    if tracing::dispatcher::has_been_set() {
        tracing::warn!(target: "burnring", "{message}");
    } else {
        eprintln!("burnring: warning: {message}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_ranks_are_joined() {
        assert_eq!(RankList(&[2]).to_string(), "rank 2");
        assert_eq!(RankList(&[0, 1, 2, 3, 7, 9, 10]).to_string(), "ranks 0-3, 7, 9-10");
    }
}
