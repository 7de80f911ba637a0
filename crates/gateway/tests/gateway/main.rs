//! `burn::Tensor` on routed devices, in this process and in workers.

mod access;
mod collectives;
mod endings;
mod protocol;
mod support;
mod tensors;
