//! Training with rare synchronisation: DiLoCo (Douillard et al., 2023), with the fragments and the overlap of
//! Streaming DiLoCo (2025).

mod fragments;
mod outer_loop;
mod quantize;

pub(crate) use outer_loop::OuterLoop;
