use burnring_core::{CommError, ErrorKind};

pub(crate) fn invalid(message: impl std::fmt::Display) -> CommError {
    CommError::new(ErrorKind::InvalidCall, message)
}
