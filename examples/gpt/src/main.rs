//! A small byte-level GPT, trained on several processes.

fn main() {}
