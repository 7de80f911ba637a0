//! Data-parallel training for Burn modules.
