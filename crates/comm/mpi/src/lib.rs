//! The MPI backend.
