//! Saving, resuming and exporting, and loading a rank's share of weights.

mod best;
#[cfg(unix)]
mod changes;
mod damage;
#[cfg(unix)]
mod dtypes;
#[cfg(unix)]
mod faults;
#[cfg(unix)]
mod frozen;
mod growth;
mod joint;
mod misfits;
mod ownership;
mod pretrained;
mod publishing;
mod resuming;
mod run;
mod same_bits;
mod saving;
#[cfg(unix)]
mod slurm;
mod stored_format;
mod strategies;
#[cfg(unix)]
mod user_state;
