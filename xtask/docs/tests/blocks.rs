//! Every block of Rust in the README and in docs/, as the build script gathers them. They are
//! compiled and not run, since most need a job of several ranks.

#![allow(
    unused,
    unsafe_code,
    non_local_definitions,
    unnameable_test_items,
    unreachable_pub,
    missing_docs
)]
#![allow(clippy::all, clippy::undocumented_unsafe_blocks)]

/// A value that a block takes from the program around it.
fn given<T>() -> T {
    unreachable!("no block is run")
}

include!(concat!(env!("OUT_DIR"), "/blocks.rs"));

#[test]
fn no_block_is_left_out() {
    let mut compiled = COMPILED.iter();
    for page in xtask_docs::pages() {
        for (line, block) in xtask_docs::Page::read(&page).blocks {
            let place = format!("{}:{line}", page.display());
            assert_eq!(compiled.next(), Some(&&*block), "{place} needs a plain ```rust fence");
        }
    }
    assert!(compiled.next().is_none() && !COMPILED.is_empty());
}
