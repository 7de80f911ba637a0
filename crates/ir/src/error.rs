use std::error::Error;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// Why a tensor has no value: the root cause, where it arose, and how far it has travelled.
///
/// Clones share the origin, so passing the error on allocates nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorError {
    origin: Arc<Origin>,
    skipped: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Origin {
    cause: String,
    rank: Option<usize>,
    device: Option<String>,
    operation: Option<String>,
}

impl TensorError {
    /// The most bytes of a cause that are kept. The limit lets any error fit in one frame.
    const MAX_CAUSE_LEN: usize = 4096;
    const MAX_LABEL_LEN: usize = 256;

    /// Creates an error with this root cause, of which the first 4 KiB are kept.
    pub fn new(cause: impl fmt::Display) -> Self {
        let origin = Origin {
            cause: shortened(cause, Self::MAX_CAUSE_LEN),
            rank: None,
            device: None,
            operation: None,
        };
        Self { origin: Arc::new(origin), skipped: 0 }
    }

    /// Creates an error from `error` and its sources. A `TensorError` among them is the root cause
    /// already, and is returned as it is.
    pub fn from_error(error: &(dyn Error + 'static)) -> Self {
        let mut cause = String::new();
        for link in std::iter::successors(Some(error), |link| (*link).source()) {
            if let Some(root) = link.downcast_ref::<Self>() {
                return root.clone();
            }
            let text = link.to_string();
            if cause.is_empty() {
                cause = text;
            } else if !cause.contains(&text) {
                cause = format!("{cause}: {text}");
            }
        }
        Self::new(cause)
    }

    /// Runs `work`, and makes a panic in it the root cause. Burn reports many failures that way.
    #[doc(hidden)]
    pub fn catching<T>(work: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            Err(Self::new(text.unwrap_or("a panic with no message")))
        })
    }

    /// Records the rank where the failure arose, unless one is recorded already.
    #[must_use]
    pub fn on_rank(mut self, rank: usize) -> Self {
        if self.origin.rank.is_none() {
            Arc::make_mut(&mut self.origin).rank = Some(rank);
        }
        self
    }

    /// Records the device where the failure arose, unless one is recorded already.
    #[must_use]
    pub fn on_device(mut self, device: impl fmt::Display) -> Self {
        if self.origin.device.is_none() {
            Arc::make_mut(&mut self.origin).device = Some(shortened(device, Self::MAX_LABEL_LEN));
        }
        self
    }

    /// Records the operation that failed, unless one is recorded already.
    #[must_use]
    pub fn in_operation(mut self, operation: impl fmt::Display) -> Self {
        if self.origin.operation.is_none() {
            let operation = shortened(operation, Self::MAX_LABEL_LEN);
            Arc::make_mut(&mut self.origin).operation = Some(operation);
        }
        self
    }

    /// Returns the error for the output of an operation that was skipped because of this one.
    #[must_use]
    pub fn passed_on(mut self) -> Self {
        self.skipped = self.skipped.saturating_add(1);
        self
    }

    /// What went wrong in the first place.
    pub fn root_cause(&self) -> &str {
        &self.origin.cause
    }

    /// The rank where the failure arose, numbered as in the whole job.
    pub fn rank(&self) -> Option<usize> {
        self.origin.rank
    }

    /// The device where the failure arose.
    pub fn device(&self) -> Option<&str> {
        self.origin.device.as_deref()
    }

    /// The operation that failed.
    pub fn operation(&self) -> Option<&str> {
        self.origin.operation.as_deref()
    }

    /// How many operations were skipped between the failure and this tensor.
    pub fn skipped(&self) -> u64 {
        self.skipped
    }
}

impl fmt::Display for TensorError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let notes = [
            self.operation().map(|operation| format!("in {operation}")),
            self.rank().map(|rank| format!("on rank {rank}")),
            self.device().map(|device| format!("on {device}")),
            match self.skipped {
                0 => None,
                1 => Some("1 operation skipped since".to_owned()),
                count => Some(format!("{count} operations skipped since")),
            },
        ];
        let notes: Vec<String> = notes.into_iter().flatten().collect();
        f.write_str(self.root_cause())?;
        if !notes.is_empty() {
            write!(f, " ({})", notes.join(", "))?;
        }
        Ok(())
    }
}

impl Error for TensorError {}

fn shortened(text: impl fmt::Display, limit: usize) -> String {
    let mut text = text.to_string();
    if text.len() > limit {
        text.truncate(text.floor_char_boundary(limit - '…'.len_utf8()));
        text.push('…');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_origin_is_kept_and_survives_the_wire() {
        let error = TensorError::new("out of memory").in_operation("matmul").on_device("gpu:0");
        let error = error.on_rank(2).passed_on().on_rank(5).in_operation("add").passed_on();

        let bytes = postcard::to_stdvec(&error).unwrap();
        let received: TensorError = postcard::from_bytes(&bytes).unwrap();

        assert_eq!(
            received.to_string(),
            "out of memory (in matmul, on rank 2, on gpu:0, 2 operations skipped since)"
        );
    }

    #[test]
    fn a_long_cause_is_cut_between_characters() {
        let error = TensorError::new("é".repeat(TensorError::MAX_CAUSE_LEN));

        assert!(error.root_cause().len() <= TensorError::MAX_CAUSE_LEN);
        assert!(error.root_cause().ends_with("é…"));
    }

    #[derive(Debug)]
    struct Wrapper(Box<dyn Error>);

    impl fmt::Display for Wrapper {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("cannot load the batch")
        }
    }

    impl Error for Wrapper {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(&*self.0)
        }
    }

    #[test]
    fn sources_are_followed_to_the_root() {
        let plain = Wrapper("disk full".into());
        let root = TensorError::new("disk full").on_rank(1);

        assert_eq!(
            TensorError::from_error(&plain).root_cause(),
            "cannot load the batch: disk full"
        );
        assert_eq!(TensorError::from_error(&Wrapper(Box::new(root.clone()))), root);
    }
}
