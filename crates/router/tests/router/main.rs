//! The router as its users see it. One program, since each that links Burn is slow to build.

mod collectives;
mod failures;
mod losses;
mod moves;
mod queues;
mod support;
mod workers;
