//! Device memory for Burn's CUDA tensors, which NCCL then reduces on the card.
//!
//! This crate is a part of `burnring`, and only what that crate re-exports is stable.

#![cfg(feature = "cuda")]

mod bucket;
mod card;
mod memory;

pub use card::{Card, cards};
pub use memory::{card_of, open};
