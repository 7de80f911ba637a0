//! Text as a Burn dataset. Nothing here knows of other ranks.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::{Dataset, DatasetError};
use burn::prelude::*;

/// How many bytes the model sees at once.
pub(crate) const CONTEXT: usize = 64;
pub(crate) const PROMPT_LEN: usize = CONTEXT / 2;

const DOCUMENTATION: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/docs.txt"));

/// Every rank holds the whole text in memory.
const MAX_BYTES: usize = 1 << 30;

/// A text cut into windows, each of which starts on the last byte of the one before.
pub(crate) struct Text(Vec<u8>);

/// The model's input, and one byte more as the last target.
type Window = [u8; CONTEXT + 1];

impl Text {
    /// Reads the file at `path`, or takes burnring's documentation.
    pub(crate) fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path else { return Ok(Self(DOCUMENTATION.to_vec())) };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the data file {path:?}"))?;

        let (len, least) = (bytes.len(), CONTEXT + 1);
        ensure!(len > 0, "the data file {path:?} is empty: give one of at least {least} bytes");
        ensure!(len >= least, "the data file {path:?} is too short: it has {len} of {least} bytes");
        ensure!(len <= MAX_BYTES, "the data file {path:?} is too long: give one of at most 1 GiB");
        Ok(Self(bytes))
    }

    /// The first bytes, as a prompt.
    pub(crate) fn opening(&self) -> Vec<u8> {
        self.0[..PROMPT_LEN].to_vec()
    }
}

impl Dataset<Window> for Text {
    fn get(&self, index: usize) -> Result<Window, DatasetError> {
        self.0[index * CONTEXT..][..=CONTEXT].try_into().map_err(DatasetError::new)
    }

    fn len(&self) -> usize {
        (self.0.len() - 1) / CONTEXT
    }
}

/// Bytes, and for each the byte that follows it. Both are `[sequences, CONTEXT]`.
#[derive(Clone, Debug)]
pub(crate) struct Batch {
    pub inputs: Tensor<2, Int>,
    pub targets: Tensor<2, Int>,
}

pub(crate) struct TextBatcher;

impl Batcher<Window, Batch> for TextBatcher {
    fn batch(&self, windows: Vec<Window>, device: &Device) -> Batch {
        let bytes = TensorData::new(windows.concat(), [windows.len(), CONTEXT + 1]);
        let bytes = Tensor::<2, Int>::from_data(bytes, device);
        Batch { inputs: bytes.clone().slice(s![.., ..CONTEXT]), targets: bytes.slice(s![.., 1..]) }
    }
}
