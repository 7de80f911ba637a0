use std::fmt;

/// What runs a group's collectives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BackendType {
    /// burnring's own algorithms, over shared memory, TCP and registered transports.
    #[default]
    Native,
    /// An MPI library.
    Mpi,
    /// NVIDIA's NCCL.
    Nccl,
    /// Gloo.
    Gloo,
    /// A backend from [`register_backend`](crate::register_backend), whose name the settings give.
    Custom,
}

impl BackendType {
    pub(crate) fn named(name: &str) -> Self {
        let known = [Self::Native, Self::Mpi, Self::Nccl, Self::Gloo];
        known.into_iter().find(|known| known.to_string() == name).unwrap_or(Self::Custom)
    }
}

/// The name that `BURNRING_BACKEND` takes.
impl fmt::Display for BackendType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Native => "native",
            Self::Mpi => "mpi",
            Self::Nccl => "nccl",
            Self::Gloo => "gloo",
            Self::Custom => "custom",
        })
    }
}
