//! What a checkpoint holds and where. The `checkpoint` module's documentation specifies the format,
//! which every later release must still read. Until version 2 is released, this rewrites its
//! examples: `cargo test -p burnring-train --test training -- --ignored write_version_2`.
//!
//! A manifest names no file and gives no offset. Those follow from its id and the shards' headers.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::Read;
use std::iter::zip;
use std::path::Path;

use burnring_core::{CommResult, Rank};
use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use super::metric::Metric;
use super::notation::Number;
use super::tensor_file::{burn_type, open_plain, value_size};
use super::{unreadable, unusable};
use crate::data::DataOrder;
use crate::hex::Hex;
use crate::lineage::Ancestor;
use crate::placement::Region;
use crate::precision::LossScale;

const FORMAT: &str = "burnring-checkpoint";
const VERSION: u64 = 2;

/// Starts the name of a parameter or running statistic.
pub(crate) const MODEL: &str = "model/";
pub(crate) const OPTIMIZER: &str = "optimizer/";
/// Starts the name of a running statistic that the trainer keeps more precisely than the model.
pub(crate) const STATISTICS: &str = "statistics/";
/// Starts the name of the moving average of a parameter.
pub(crate) const EMA: &str = "ema/";
/// Start the names of what DiLoCo's outer optimizer has for a parameter.
pub(crate) const OUTER_WEIGHTS: &str = "outer/weights/";
pub(crate) const OUTER_MOMENTUM: &str = "outer/momentum/";
pub(crate) const LOSSES: &str = "losses";

/// The name of the user's state that `holder` is the first rank to have.
pub(crate) fn state_name(holder: Rank) -> String {
    if holder == 0 { "state".to_owned() } else { format!("state/{holder}") }
}

/// The name of what `rank` has learned about the order of its gradients.
pub(crate) fn forecast_name(rank: Rank) -> String {
    format!("buckets/{rank}")
}

/// Starts the names of the optimizer's tensors for `parameter`.
pub(crate) fn optimizer_prefix(parameter: &str) -> String {
    format!("{OPTIMIZER}{parameter}/")
}

/// Starts the name that the shards have for each tensor of a further trainer, counted from 0.
pub(crate) fn trainer_prefix(index: usize) -> String {
    format!("trainers/{index}/")
}

pub(crate) type Numbers = BTreeMap<String, Number>;

/// A member that an earlier version lacks has a default.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub(crate) run: Hex,
    #[serde(default)]
    pub(crate) ancestors: Vec<Ancestor>,
    /// Tells this save's files from those of another at the same step.
    pub(crate) id: Hex,
    pub(crate) shards: usize,
    /// Of the run's random numbers. Earlier releases saved none.
    #[serde(default)]
    pub(crate) seed: Option<Hex>,
    pub(crate) position: u64,
    pub(crate) skipped_in_a_row: u64,
    /// The power of two by which losses are divided where ranks mix their gradients in backward.
    #[serde(default)]
    pub(crate) loss_unit: Option<f64>,
    #[serde(default)]
    pub(crate) loss_scale: Option<LossScale>,
    /// The one that the program has set in place of the schedule's.
    #[serde(default)]
    pub(crate) learning_rate: Option<f64>,
    /// The names of the trained weights, if the program has changed the model during training.
    #[serde(default)]
    pub(crate) trained: Option<BTreeSet<String>>,
    #[serde(default)]
    pub(crate) metric: Option<Metric>,
    pub(crate) data: Option<DataOrder>,
    /// Each shard of a stream that has been read to its end, and its number of samples.
    #[serde(default)]
    pub(crate) shard_lengths: Vec<(usize, u64)>,
    pub(crate) schedule: Numbers,
    /// The schedule's state before its first step.
    #[serde(default)]
    pub(crate) first_schedule: Option<Numbers>,
    /// Has every parameter that the optimizer has state for, be it only tensors or nothing.
    pub(crate) optimizer: BTreeMap<String, Numbers>,
    /// By parameter, the name of its optimizer, where the fields of its state do not tell.
    #[serde(default)]
    pub(crate) algorithms: BTreeMap<String, String>,
    /// By rank, the [holder](state_name) of its user's state, unless it has set none.
    #[serde(default)]
    pub(crate) states: Vec<Option<Rank>>,
    pub(crate) tensors: BTreeMap<String, Entry>,
    /// Those that were saved with this one, whose tensors are in the same shards.
    #[serde(default)]
    pub(crate) trainers: Vec<Manifest>,
}

/// A whole tensor, and the parts that make it up.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) export_transposed: bool,
    pub(crate) parts: Vec<Part>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) shard: usize,
    pub(crate) start: Vec<usize>,
    pub(crate) shape: Vec<usize>,
    pub(crate) xxh3: Hex,
}

/// The members that no version may change.
#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    format: String,
    version: u64,
    #[serde(flatten)]
    rest: T,
}

#[derive(Serialize, Deserialize)]
struct Sealed<T> {
    xxh3: Hex,
    #[serde(flatten)]
    manifest: T,
}

impl Manifest {
    pub(crate) fn read(path: &Path) -> CommResult<Self> {
        let mut bytes = Vec::new();
        let read = open_plain(path).and_then(|mut file| file.read_to_end(&mut bytes));
        read.map_err(|error| unreadable(path, error))?;
        Self::decode(&bytes).map_err(|problem| unusable(path, problem))
    }

    pub(crate) fn encode(&self) -> serde_json::Result<String> {
        let rest = Sealed { xxh3: Hex(0), manifest: self };
        let text =
            serde_json::to_string(&Envelope { format: FORMAT.into(), version: VERSION, rest })?;
        Ok(text.replacen(&Hex(0).to_string(), &Hex::of(text.as_bytes()).to_string(), 1))
    }

    /// Checks that each tensor's parts lie inside it and cover each value once.
    pub(crate) fn check(&self) -> Result<(), String> {
        self.trainers.iter().try_for_each(Self::check)?;
        self.tensors.iter().try_for_each(|(name, entry)| {
            entry.check(self.shards).map_err(|problem| format!("`{name}` {problem}"))
        })
    }

    /// Whether this part of a tensor is a segment of the losses, whose file other checkpoints may share.
    pub(crate) fn is_segment(&self, name: &str, part: &Part) -> bool {
        let others = self.tensors.iter().filter(|(name, _)| *name != LOSSES);
        name == LOSSES
            && self.tensors[LOSSES].dtype == Dtype::F64
            && part.shard != 0
            && others.flat_map(|(_, entry)| &entry.parts).all(|other| other.shard != part.shard)
    }

    fn decode(bytes: &[u8]) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Anything {}

        let damaged = |problem: &dyn fmt::Display| format!("is damaged: {problem}");
        let text = str::from_utf8(bytes).map_err(|error| damaged(&error))?;
        let Envelope { format, version, rest: Anything {} } = serde_json::from_str(text)
            .map_err(|error| format!("is damaged, or is no checkpoint's manifest: {error}"))?;
        if format != FORMAT {
            return Err(format!("is no checkpoint's manifest: its format is {format:?}"));
        } else if !(1..=VERSION).contains(&version) {
            return Err(format!(
                "has format version {version}, and this release of burnring reads only versions \
                 1 to {VERSION}. Use the release that wrote it, or a later one"
            ));
        }
        let Sealed::<Self> { xxh3, mut manifest } =
            serde_json::from_str(text).map_err(|error| damaged(&error))?;
        if Hex::of(text.replacen(&xxh3.to_string(), &Hex(0).to_string(), 1).as_bytes()) != xxh3 {
            return Err(damaged(&"it does not match its checksum"));
        }
        if version == 1 && manifest.tensors.contains_key(&state_name(0)) {
            // Only rank 0's was saved.
            manifest.states = vec![Some(0)];
        }
        manifest.check().map_err(|problem| damaged(&problem))?;
        Ok(manifest)
    }
}

impl Entry {
    pub(crate) fn region_of(&self, part: &Part) -> Region {
        Region { whole: self.shape.clone(), start: part.start.clone(), shape: part.shape.clone() }
    }

    fn check(&self, shards: usize) -> Result<(), String> {
        let Self { dtype, shape, parts, export_transposed } = self;
        // With 0 counted as 1, no product of some of the lengths can overflow either.
        let bytes = shape.iter().try_fold(value_size(*dtype), |n, len| n.checked_mul(*len.max(&1)));
        if burn_type(*dtype).is_none() || bytes.is_none() || *export_transposed && shape.len() != 2
        {
            return Err(format!("cannot be {dtype} {shape:?}"));
        }
        let fits = |part: &Part| {
            let ends = zip(&part.start, &part.shape).map(|(start, len)| start.checked_add(*len));
            part.shard < shards
                && [part.start.len(), part.shape.len()] == [shape.len(); 2]
                && zip(ends, shape).all(|(end, whole)| end.is_some_and(|end| end <= *whole))
        };
        if !parts.iter().all(fits) {
            return Err("has a part that lies outside it, or in no shard".to_owned());
        }

        let mut holders: Vec<_> = parts.iter().map(|part| part.shard).collect();
        holders.sort_unstable();
        if let Some(pair) = holders.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(format!("is in shard {} twice", pair[0]));
        }
        let mut regions: Vec<_> = parts.iter().map(|part| self.region_of(part)).collect();
        regions.sort();
        for (index, region) in regions.iter().enumerate() {
            let end = region.ranges().first().map_or(1, |rows| rows.end);
            let later = regions[index + 1..].iter();
            let mut near = later.take_while(|other| other.start.first().is_none_or(|&it| it < end));
            if let Some(other) = near.find(|other| region.overlap(other).is_some()) {
                return Err(format!("has parts that overlap: {region} and {other}"));
            }
        }
        let held: usize = regions.iter().map(Region::len).sum();
        match shape.iter().product::<usize>() {
            all if all == held => Ok(()),
            all => Err(format!("has {all} values, but its parts hold {held}")),
        }
    }
}
