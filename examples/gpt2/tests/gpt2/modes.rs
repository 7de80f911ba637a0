//! Every way to split the model gives the numbers of Burn's own layers on one process.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use safetensors::SafeTensors;

use crate::support::{Job, WORDS, workplace};

/// Four windows in all, so every step sees the same.
const SHORT: &str = "--tokens 2 --data text --context 4 --batch 4 --steps 2";

fn record(folder: &Path, ranks: usize, flags: &str) -> HashMap<String, Vec<f64>> {
    Job::local(folder, ranks, &format!("{SHORT} --record record {flags}")).succeeds();
    let file = fs::read(folder.join("record")).unwrap();
    let values =
        |bytes: &[u8]| bytes.as_chunks().0.iter().map(|&it| f64::from_le_bytes(it)).collect();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    tensors.into_iter().map(|(name, view)| (name, values(view.data()))).collect()
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-5);
    assert!(is_close && actual.len() == expected.len(), "{actual:?}, not {expected:?}");
}

#[test]
fn all_modes_agree_with_one_process_and_read_only_their_share() {
    // A pipeline of one stage is the plain model.
    let alone = record(workplace("").path(), 1, "--parallel pipeline,fsdp");
    assert_eq!(alone["pipeline.logits"].len(), 4 * WORDS);
    assert!(alone["fsdp.losses"][1] < alone["fsdp.losses"][0]);

    for ranks in 2..=4 {
        let folder = workplace("transformer.");
        let split = record(folder.path(), ranks, "--checkpoint tuned");
        for (mode, reference) in
            [("tensor", "pipeline"), ("pipeline", "pipeline"), ("fsdp", "fsdp")]
        {
            for name in ["tokens", "logits", "losses"] {
                assert_close(
                    &split[&format!("{mode}.{name}")],
                    &alone[&format!("{reference}.{name}")],
                );
            }
            let share = alone["pipeline.bytes_read"][0] * (1.0 / ranks as f64 + 0.2);
            let read = &split[&format!("{mode}.bytes_read")];
            assert!(read.iter().all(|&bytes| bytes < share), "{mode}: {read:?}");
        }
        burnring::checkpoint::export(folder.path().join("tuned"), folder.path().join("whole"))
            .unwrap();
    }
}

#[test]
fn what_does_not_fit_the_model_is_refused() {
    let folder = workplace("");
    let refused = |flags: &str, expected| Job::local(folder.path(), 2, flags).fails(expected);
    refused("--tokens 7", "more than the model's 9 positions");
    refused("--tokens 1 --context 10", "--context 10 is more than");
    refused("--checkpoint model", "is not empty");
    refused("--tokens 1 --parallel tensor --checkpoint new", "--parallel must have fsdp");
    refused("--tokens 1 --data absent", "cannot read \"absent\"");

    let file = folder.path().join("model/config.json");
    let config = fs::read_to_string(&file).unwrap();
    for (old, new, expected) in [
        ("\"gpt2\"", "\"bert\"", "model_type is \"bert\""),
        ("\"n_head\":5", "\"n_head\":3", "not a multiple of n_head 3"),
        ("\"vocab_size\":23", "\"vocab_size\":20", "the tokenizer gives token 22"),
        ("\"n_layer\":4", "\"n_layer\":5", "h.4.ln_1"),
    ] {
        fs::write(&file, config.replace(old, new)).unwrap();
        refused("--tokens 1 --parallel pipeline", expected);
    }
}
