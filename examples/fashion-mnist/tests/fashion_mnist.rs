//! Runs the example on real processes, on a few generated pictures.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::TempDir;

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";

fn idx(shape: &[u32], values: impl IntoIterator<Item = u8>) -> Vec<u8> {
    let sizes = shape.iter().flat_map(|size| size.to_be_bytes());
    [0, 0, 8, shape.len() as u8].into_iter().chain(sizes).chain(values).collect()
}

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
}

/// Pictures of three classes, each bright in its own band of rows.
fn images(count: u32) -> Vec<u8> {
    let pixel =
        |at: u32| if at % 784 / 280 == at / 784 % 3 { 200 } else { 0 } + (at * 7 % 50) as u8;
    idx(&[count, 28, 28], (0..count * 784).map(pixel))
}

fn labels(count: u32) -> Vec<u8> {
    idx(&[count], (0..count).map(|at| (at % 3) as u8))
}

/// A plain training set and a gzipped test set.
fn dataset() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, bytes: Vec<u8>| fs::write(folder.path().join(name), bytes).unwrap();
    write(IMAGES, images(15));
    write(LABELS, labels(15));
    write("t10k-images-idx3-ubyte.gz", gzipped(&images(7)));
    write("t10k-labels-idx1-ubyte.gz", gzipped(&labels(7)));
    folder
}

fn run(folder: &Path, ranks: usize, flags: &str) -> Vec<Output> {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let start = |rank: usize| {
        Command::new(env!("CARGO_BIN_EXE_burnring-fashion-mnist"))
            .args(format!("--data . --artifacts out --batch 6 {flags}").split_whitespace())
            .current_dir(folder)
            .envs([("RANK", rank), ("WORLD_SIZE", ranks)].map(|(name, n)| (name, n.to_string())))
            .envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port.to_string())])
            .env("BURNRING_TRACE_DIR", "off")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let processes: Vec<_> = (0..ranks).map(start).collect();
    processes.into_iter().map(|process| process.wait_with_output().unwrap()).collect()
}

#[test]
fn two_ranks_learn_and_resume_and_only_the_first_prints() {
    let folder = dataset();
    for (flags, first_epoch) in [("--json", 1), ("--json --resume 1", 2)] {
        let ranks = run(folder.path(), 2, flags);
        assert!(ranks.iter().all(|rank| rank.status.success()), "{ranks:?}");
        assert!(ranks[1].stdout.is_empty());

        let printed = String::from_utf8_lossy(&ranks[0].stdout);
        assert!(printed.starts_with(&format!("epoch {first_epoch}, train on 15")), "{printed}");
        assert!(printed.ends_with("{\"test_accuracy\":100.0}\n"), "{printed}");
    }
}

#[test]
fn a_bad_file_is_named_with_its_fault() {
    let cut = |mut bytes: Vec<u8>| {
        bytes.truncate(bytes.len() - 10);
        Some(bytes)
    };
    for (name, bytes, fault) in [
        (IMAGES, None, "dataset-fashion-mnist"),
        (IMAGES, Some(Vec::new()), "no whole IDX header"),
        (IMAGES, Some(b"<html>".to_vec()), "not an IDX file"),
        (IMAGES, Some(labels(15)), "its shape is [15]"),
        (IMAGES, Some(idx(&[1, 32, 32], [])), "its shape is [1, 32, 32]"),
        (IMAGES, Some(idx(&[u32::MAX, 28, 28], [])), "limit of 1 GiB"),
        (IMAGES, Some(images(0)), "no items"),
        (IMAGES, cut(images(15)), "ends after 11750 of its 11760 values"),
        (IMAGES, cut(gzipped(&images(15))), "damaged"),
        (LABELS, Some(idx(&[15], [0; 16])), "goes on after its 15 values"),
        (LABELS, Some(labels(14)), "has 14 labels"),
        (LABELS, Some(idx(&[15], [10; 15])), "the label 10"),
    ] {
        let folder = dataset();
        let path = folder.path().join(name);
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();

        let Output { status, stderr, .. } = run(folder.path(), 1, "").remove(0);
        let error = String::from_utf8_lossy(&stderr);
        assert!(
            status.code() == Some(1) && error.contains(name) && error.contains(fault),
            "{error}"
        );
    }
}
