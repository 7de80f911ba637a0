//! Commands for working on burnring.

fn main() {}
