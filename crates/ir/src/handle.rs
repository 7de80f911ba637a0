use crate::TensorError;

/// A value that exists, is still to come, or was lost to a failure.
///
/// Collectives and messages take a handle as their input. An `Errored` input matches any shape, and
/// spoils only the outputs that depend on it:
///
/// | Call | What is `Errored` |
/// |---|---|
/// | `all_reduce`, `reduce`, `reduce_scatter` | Every output |
/// | `broadcast` | Every output, if the input is the root's |
/// | `all_gather`, `gather`, `all_to_all`, `scatter` | The pieces that come from that input. In `all_to_all`, all of a rank's values are one input |
/// | `send_to` | What the receiver gets. The send succeeds |
///
/// A rank that passed a plain value gets `Err` instead, with the same [`TensorError`] in its
/// `tensor_error()`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Handle<H> {
    /// Nothing has written the value yet.
    #[default]
    NotInit,
    /// The value is here.
    Existing(H),
    /// The work that was to write the value failed, or read a value that had.
    Errored(TensorError),
}

impl<H> Handle<H> {
    /// Returns the value, or the error that took its place. `NotInit` is an error too.
    pub fn into_result(self) -> Result<H, TensorError> {
        match self {
            Self::NotInit => Err(TensorError::new("the value was read before it was written")),
            Self::Existing(value) => Ok(value),
            Self::Errored(error) => Err(error),
        }
    }

    /// Returns the error that took the value's place, if one did.
    pub fn error(&self) -> Option<&TensorError> {
        match self {
            Self::Errored(error) => Some(error),
            Self::NotInit | Self::Existing(_) => None,
        }
    }

    /// Borrows the value.
    pub fn as_ref(&self) -> Handle<&H> {
        match self {
            Self::NotInit => Handle::NotInit,
            Self::Existing(value) => Handle::Existing(value),
            Self::Errored(error) => Handle::Errored(error.clone()),
        }
    }

    /// Converts the value, and leaves an error as it is.
    pub fn map<T>(self, convert: impl FnOnce(H) -> T) -> Handle<T> {
        self.and_then(|value| Handle::Existing(convert(value)))
    }

    /// Converts the value with a function that may fail, and leaves an error as it is.
    pub fn and_then<T>(self, convert: impl FnOnce(H) -> Handle<T>) -> Handle<T> {
        match self {
            Self::NotInit => Handle::NotInit,
            Self::Existing(value) => convert(value),
            Self::Errored(error) => Handle::Errored(error),
        }
    }
}

/// An `Err` becomes `Errored`, through [`TensorError::from_error`].
impl<H, E: std::error::Error + 'static> From<Result<H, E>> for Handle<H> {
    fn from(result: Result<H, E>) -> Self {
        match result {
            Ok(value) => Self::Existing(value),
            Err(error) => Self::Errored(TensorError::from_error(&error)),
        }
    }
}
