//! Damage is named on every rank, and a manifest is not believed.

use std::fs;
use std::path::{Path, PathBuf};

use burnring_testkit::on_threads;
use burnring_train::checkpoint::{Checkpoints, export};
use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::run::*;
use crate::fixture::assert_says;

/// Checks that every way to read `directory` fails with `words`, and changes nothing.
#[track_caller]
fn assert_refused(directory: &Path, words: &[&str]) {
    on_threads(2, |group| {
        let (mut trainer, mut batches) = (start(&group, 1), batches(3));
        let before = trainer.weight_digest().unwrap();
        for is_gathered in [false, true] {
            let mut checkpoints = Checkpoints::new(directory).gathered(is_gathered);
            assert_says(checkpoints.resume(&mut trainer, &mut batches), words);
        }
        assert_eq!((trainer.weight_digest().unwrap(), batches.position()), (before, 0));
    });
}

/// The manifest and the two shards.
fn files(directory: &Path) -> Vec<PathBuf> {
    let folder = step_folder(directory, 2);
    names_in(&folder).iter().map(|name| folder.join(name)).collect()
}

#[test]
fn a_missing_or_damaged_shard_is_named() {
    let directory = saved();
    let shard = &files(directory.path())[2];
    let (name, whole) = (shard.to_str().unwrap(), fs::read(shard).unwrap());
    let mut flipped = whole.clone();
    *flipped.last_mut().unwrap() ^= 1;
    let other = fs::read(&files(directory.path())[1]).unwrap();
    for (bytes, words) in [
        (&flipped[..], "does not match its checksum"),
        (&whole[..whole.len() - 1], "bytes of data"),
        (&whole[..3], "does not start with a whole safetensors header"),
        (&[0xff; 64], "does not start with a whole safetensors header"),
        (&other, "as its manifest says"),
    ] {
        fs::write(shard, bytes).unwrap();
        assert_refused(directory.path(), &[name, words]);
    }

    fs::remove_file(shard).unwrap();
    assert_refused(directory.path(), &[name, "is missing"]);
    let file = directory.path().join("model.safetensors");
    fs::write(&file, "earlier").unwrap();
    assert_says(export(directory.path(), &file), &[name, "is missing"]);
    assert_eq!(fs::read(file).unwrap(), b"earlier");
    assert_eq!(names_in(directory.path()), ["model.safetensors", "step-00000002"]);
}

#[test]
fn a_damaged_or_later_manifest_is_refused() {
    let directory = saved();
    let manifest = &files(directory.path())[0];
    let text = fs::read_to_string(manifest).unwrap();
    let later = r#"{"format":"burnring-checkpoint","version":3,"tensors":"elsewhere"}"#;
    for (text, words) in [
        (text.replace(r#""position":2"#, r#""position":3"#), "does not match its checksum"),
        (text[..text.len() / 2].to_owned(), "is damaged"),
        (
            later.to_owned(),
            "has format version 3, and this release of burnring reads only versions 1 to 2",
        ),
    ] {
        fs::write(manifest, text).unwrap();
        assert_refused(directory.path(), &["manifest.json", words]);
    }
}

#[test]
fn a_manifest_is_not_trusted_for_paths_or_lengths() {
    let directory = saved();
    let manifest = &files(directory.path())[0];
    let sound: Value = serde_json::from_slice(&fs::read(manifest).unwrap()).unwrap();
    let entry = |whole: u64, parts: &[(u64, u64, u64)]| {
        let parts = parts.iter().map(|(shard, start, len)| {
            json!({"shard": shard, "start": [start], "shape": [len], "xxh3": "0123456789abcdef"})
        });
        json!({"dtype": "F32", "shape": [whole], "parts": Vec::from_iter(parts)})
    };
    let (bias, huge) = ("/tensors/model~1first.bias", 1 << 50);
    for (member, value, words) in [
        ("/id", json!("../../../other"), "is not 16 hexadecimal digits"),
        (bias, entry(3, &[(7, 0, 3)]), "in no shard"),
        (bias, entry(3, &[(0, u64::MAX, 3)]), "lies outside it"),
        (bias, entry(3, &[(0, 0, 2)]), "has 3 values, but its parts hold 2"),
        (bias, entry(3, &[(0, 0, 2), (1, 1, 1)]), "has parts that overlap"),
        (bias, entry(u64::MAX, &[]), "cannot be F32"),
        (bias, entry(2 * huge, &[(0, 0, huge), (1, huge, huge)]), "as its manifest says"),
    ] {
        let mut forged = sound.clone();
        *forged.pointer_mut(member).unwrap() = value;
        // Sealed as the docs describe it.
        forged["xxh3"] = json!("0000000000000000");
        forged["xxh3"] = json!(format!("{:016x}", xxh3_64(forged.to_string().as_bytes())));
        fs::write(manifest, forged.to_string()).unwrap();
        assert_says(export(directory.path(), directory.path().join("out")), &[words]);
    }
}
