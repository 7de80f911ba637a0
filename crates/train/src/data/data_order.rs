use burnring_core::{CommError, CommResult, ErrorKind};
use serde::{Deserialize, Serialize};

use super::shuffle::Shuffle;

/// What decides the samples of each step. Checkpoints store it under these names.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct DataOrder {
    /// For a stream, its number of shards.
    pub(super) samples: u64,
    pub(super) global_batch: u64,
    pub(super) batches_per_step: u64,
    pub(super) seed: u64,
    #[serde(default)]
    pub(super) shuffle: Shuffle,
    #[serde(default)]
    pub(crate) stream: Option<StreamOrder>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct StreamOrder {
    /// How many shards are read side by side.
    pub(super) readers: u64,
    pub(super) shuffle_window: u64,
    /// Without them it never ends.
    pub(super) epochs: Option<u64>,
}

impl DataOrder {
    /// Checks that `position` means the same samples as it did in the `saved` order.
    pub(crate) fn check_continues(self, saved: Option<Self>, position: u64) -> CommResult<()> {
        let problem = match saved {
            None if position == 0 => return Ok(()),
            None => "it was not saved after a step on `Batches`. Use".to_owned(),
            Some(saved) => {
                match saved.facts().into_iter().zip(self.facts()).find(|(a, b)| a != b) {
                    None => return Ok(()),
                    Some(((subject, saved), (_, own))) => {
                        format!(
                            "{subject} was {saved} and is now {own}. To go on with other data, use"
                        )
                    }
                }
            }
        };
        Err(CommError::new(ErrorKind::Mismatch, format!("{problem} `resume_without_batches`")))
    }

    pub(super) fn facts(self) -> Vec<(&'static str, String)> {
        let (kind, len) = match self.stream {
            Some(_) => ("a stream", "the number of shards"),
            None => ("a dataset", "the dataset's length"),
        };
        let mut facts = vec![
            ("the data", kind.to_owned()),
            (len, self.samples.to_string()),
            ("the global batch size", self.global_batch.to_string()),
            ("the number of batches in a step", self.batches_per_step.to_string()),
            ("the shuffling seed", self.seed.to_string()),
        ];
        if let Some(StreamOrder { readers, shuffle_window, epochs }) = self.stream {
            facts.extend([
                ("the number of interleaved shards", readers.to_string()),
                ("the shuffle window", shuffle_window.to_string()),
                (
                    "the number of epochs",
                    epochs.map_or("unlimited".to_owned(), |it| it.to_string()),
                ),
            ]);
        }
        facts
    }
}
