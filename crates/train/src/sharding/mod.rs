//! Divides the optimizer state, gradients and weights among the ranks.
