//! Every release must read what the earlier ones wrote. Never change the files of a version.

use std::path::Path;

use burnring_testkit::on_threads;
use burnring_train::checkpoint::Checkpoints;

use super::run::*;

/// Step 2 of [`train`] on two ranks under ZeRO, with a state of the user's.
const VERSION_1: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/checkpoint-v1");

#[test]
fn version_1_resumes() {
    assert_resumes_at(Path::new(VERSION_1), 2);
    on_threads(1, |group| {
        let mut checkpoints = Checkpoints::new(VERSION_1);
        checkpoints.resume_without_batches(&mut start(&group, 1)).unwrap();
        assert_eq!(checkpoints.state().unwrap(), Some(("best".to_owned(), 0.25)));
    });
}
