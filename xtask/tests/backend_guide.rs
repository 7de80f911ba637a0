//! The guide to writing a backend shows only code that its example compiles.

use std::fs;
use std::path::{Path, PathBuf};

fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Whole lines, whatever their depth.
fn unindented(code: &str) -> String {
    code.lines().fold("\n".to_owned(), |text, line| text + line.trim_start() + "\n")
}

#[test]
fn every_block_is_quoted_from_the_example() {
    let example = in_checkout("examples/custom-backend");
    let files = ["src", "tests"].into_iter().flat_map(|it| example.join(it).read_dir().unwrap());
    let sources: Vec<_> =
        files.map(|file| unindented(&fs::read_to_string(file.unwrap().path()).unwrap())).collect();
    let guide = fs::read_to_string(in_checkout("docs/writing-a-backend.md")).unwrap();

    let blocks: Vec<_> = guide.split("```").skip(1).step_by(2).collect();

    assert!(!blocks.is_empty());
    for block in blocks {
        let (_language, code) = block.split_once('\n').unwrap();
        let quote = unindented(code);
        assert!(sources.iter().any(|it| it.contains(&quote)), "the example has no\n{code}");
    }
}

#[test]
fn a_whole_transport_takes_under_150_lines() {
    let source = in_checkout("examples/custom-backend/src");
    let lines = |file| fs::read_to_string(source.join(file)).unwrap().lines().count();
    let total = lines("transport.rs") + lines("sockets.rs");
    assert!(total < 150, "it takes {total}");
}
