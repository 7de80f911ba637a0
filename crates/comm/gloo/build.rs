//! Compiles the bridge to Gloo.

fn main() {}
