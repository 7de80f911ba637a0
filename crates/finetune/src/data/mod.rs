//! From a file of examples to batches of packed sequences.

mod batch;
mod chat;
mod packing;
mod parquet;
mod records;
mod tokenizer;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use sha2::{Digest, Sha256};

pub(crate) use batch::{Batch, SequenceBatcher};
pub(crate) use packing::Sequence;
pub(crate) use tokenizer::{Example, Tokenizer};

/// More would make the held-out loss slower, and hardly more exact.
const MAX_HELD_OUT: usize = 500;

pub(crate) struct Data {
    pub training: Vec<Sequence>,
    pub held_out: Vec<Sequence>,
    pub summary: Summary,
}

#[derive(Serialize)]
pub(crate) struct Summary {
    pub examples: usize,
    pub held_out: usize,
    /// Conversations that are longer than a sequence.
    pub truncated: usize,
    /// Those of them whose first answer starts too late.
    pub dropped: usize,
    /// Of the training sequences.
    pub tokens: usize,
    pub counted_tokens: usize,
    pub digest: String,
}

impl Data {
    pub(crate) fn load(
        path: &Path,
        tokenizer: &Tokenizer,
        seq_len: usize,
        held_out: f64,
    ) -> Result<Self> {
        let (mut examples, mut truncated, mut dropped) = (Vec::new(), 0, 0);
        for (place, record) in records::read(path)? {
            let example =
                tokenizer.example(&record).with_context(|| format!("{}{place}", path.display()))?;
            let is_text = matches!(record, records::Record::Text(_));
            let is_cut = !is_text && example.len() > seq_len;
            let before = examples.len();
            let pieces = example.pieces(seq_len).take(if is_text { usize::MAX } else { 1 });
            examples.extend(pieces.filter(|piece| piece.counted_len() > 0));
            truncated += usize::from(is_cut);
            dropped += usize::from(is_cut && examples.len() == before);
        }
        ensure!(
            dropped == 0 || !examples.is_empty(),
            "no answer in {} starts within {seq_len} tokens. Raise --seq-len",
            path.display()
        );
        ensure!(!examples.is_empty(), "{} has nothing to learn from", path.display());

        // They are spread over the file, which may be sorted.
        let (all, count) =
            (examples.len(), ((examples.len() as f64 * held_out) as usize).min(MAX_HELD_OUT));
        let (mut index, is_held_out) = (0.., |at: usize| (at + 1) * count / all > at * count / all);
        let (held_out, training): (Vec<_>, Vec<_>) =
            examples.into_iter().partition(|_| index.next().is_some_and(is_held_out));
        let mut digest = Sha256::new();
        serde_json::to_writer(&mut digest, &training)?;
        let summary = Summary {
            examples: all,
            held_out: count,
            truncated,
            dropped,
            tokens: training.iter().map(Example::len).sum(),
            counted_tokens: training.iter().map(Example::counted_len).sum(),
            digest: format!("{:x}", digest.finalize()),
        };
        Ok(Self {
            training: packing::pack(training, seq_len),
            held_out: packing::pack(held_out, seq_len),
            summary,
        })
    }

    /// The start of an example, up to its first answer, from which to write a sample.
    pub(crate) fn prompt(&self) -> &[u32] {
        let Example { tokens, counted } = &self.held_out.first().unwrap_or(&self.training[0]).0[0];
        match counted.iter().position(|&is_counted| is_counted) {
            Some(first @ 2..) => &tokens[..first],
            _ => &tokens[..(tokens.len() / 2).clamp(1, 16)],
        }
    }
}
