//! The NCCL backend.
