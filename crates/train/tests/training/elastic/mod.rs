//! Jobs of real processes that lose and gain ranks, or are told to stop.

mod interruption;
pub(crate) mod job;
mod joins;
mod losses;
mod lossy;
mod plans;
mod preemption;
mod random;
mod replicas_apart;
mod run;
