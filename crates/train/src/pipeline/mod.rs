//! Runs the stages of a model on different ranks.
