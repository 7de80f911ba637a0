//! Runs the example on real processes, with a tiny random GPT-2 and a hub on loopback.

mod downloads;
mod modes;
mod support;
