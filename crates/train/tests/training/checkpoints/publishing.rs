//! `Export`, the inverse of `Pretrained`.

use std::path::Path;

use burn::tensor::DType;
use burnring_testkit::on_threads;
use burnring_train::checkpoint::{Checkpoints, Export, Pretrained, Source};
use burnring_train::sharding::Sharded;

use super::run::{contents_of, names_in};
use crate::fixture::*;

/// The [`Net`] of seed 0, saved in shards.
fn saved(directory: &Path) -> Export {
    on_threads(3, |group| {
        let mut trainer = trainer(&group, Sharded::new(&group, Net::new(0)).unwrap(), sgd());
        Checkpoints::new(directory.join("saved")).save(&mut trainer).unwrap();
    });
    Export::open(directory.join("saved")).unwrap()
}

/// Two matrices are fused, and all are transposed.
fn source_of(name: &str) -> Source {
    match name {
        "input.weight" => Source::named("fused").part(0, 0, 2).transposed(),
        "tied.weight" => Source::named("fused").part(0, 1, 2).transposed(),
        _ if name.ends_with("weight") => Source::named(format!("net.{name}")).transposed(),
        _ => Source::named(format!("net.{name}")),
    }
}

#[test]
fn what_is_exported_loads_back_from_one_file_or_from_several_with_an_index() {
    let directory = tempfile::tempdir().unwrap();
    let folder = directory.path().join("new/out");
    let loaded =
        || values(&Pretrained::open(&folder).unwrap().load_with(Net::new(1), source_of).unwrap());

    let export = saved(directory.path());
    export.write(&folder, source_of).unwrap();
    assert_eq!(loaded(), values(&Net::new(0)));
    let (shape, bytes) = &contents_of(&folder.join("model.safetensors"))["fused"];
    assert_eq!(
        (&shape[..], &bytes[..36]),
        (&[6, 3][..], layer(0).weight.val().transpose().into_data().as_bytes())
    );

    export.float_type(DType::BF16).max_file_bytes(50).write(&folder, source_of).unwrap();
    let files = ["model-00001-of-00003", "model-00002-of-00003", "model-00003-of-00003"]
        .map(|it| format!("{it}.safetensors"));
    assert_eq!(
        names_in(&folder),
        [&files[..], &["model.safetensors.index.json".to_owned()]].concat()
    );
    assert_close(&loaded(), &values(&Net::new(0)), 1.0 / 256.0);
}

#[test]
fn parts_that_overlap_or_leave_a_gap_are_refused_before_anything_is_written() {
    let directory = tempfile::tempdir().unwrap();
    let (export, folder) = (saved(directory.path()), directory.path().join("out"));
    let without = |skipped: &'static str| {
        move |name: &str| if name == skipped { Source::skip() } else { source_of(name) }
    };

    assert_says(
        export.write(&folder, without("tied.weight")),
        &["no parameter fills a part of `fused`"],
    );
    assert_says(export.write(&folder, |_| Source::named("same")), &["`branch.weight`", "no room"]);
    assert_says(export.write(&folder, |_| Source::skip()), &["nothing to export"]);
    assert!(!folder.exists());
    assert_says(
        export.write_with(&folder, source_of, |_, _| export.read("input.bias")),
        &["was changed to"],
    );
}
