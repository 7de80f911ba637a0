//! Runs Burn's `Learner` on several processes.
