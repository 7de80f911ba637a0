//! Saves training so that it can resume on any number of ranks.
