//! The burnring program: launch, benchmark and diagnose jobs.

fn main() {}
