//! What a program may change about training while it runs.

mod changes;
mod ema;
mod hooks;
mod rates;
