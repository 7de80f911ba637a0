//! Checkpoints that load at any world size and under any strategy.
//!
//! [`Checkpoints`] saves and resumes a [`Trainer`](crate::Trainer), [`export`] makes one safetensors
//! file of a checkpoint, and [`Pretrained`] fills a rank's part of a model from such files. [`Export`] is the
//! inverse of that.
//!
//! # The format
//!
//! This is version 2. Every later release will read it and version 1, which lacks the members and
//! tensors marked (2). The repository has examples in `crates/train/tests`: `checkpoint-v1`,
//! `checkpoint-v2` and `checkpoint-v2-gan`.
//!
//! ```text
//! runs/a/step-00000500/                          500 steps have updated the weights
//!     manifest.json
//!     shard-00000-5c1f0e7a9b3d2468.safetensors   rank 0's, in the save with this id
//!     shard-00001-5c1f0e7a9b3d2468.safetensors
//! runs/a/.saving/                                locks and unfinished saves; no checkpoint needs it
//! ```
//!
//! Each file is written as a `.draft`, flushed with `fsync` and renamed, and then its folder is
//! flushed. The manifest comes last, and a folder without one is not a checkpoint. A second save of
//! the same step has another id, so the first stays whole until the manifest is replaced. The
//! manifest's draft is created in `.saving` before any shard, and marks the save as unfinished.
//!
//! Once there are 1,024 losses, all but the latest are stored in further shards, after those of the
//! ranks. Where the file system allows, these are hard links to the files of the previous
//! checkpoint, so a save writes little more than the new losses. Each folder is still whole when it
//! is copied alone.
//!
//! ## The manifest
//!
//! The manifest holds no path or offset.
//!
//! | Member | Meaning |
//! |---|---|
//! | `format`, `version` | `"burnring-checkpoint"` and `2` |
//! | `xxh3` | The checksum of the whole file, with these 16 digits as zeros |
//! | `run` | The id of the run. Each start and each resume begins a new one |
//! | `ancestors` | The runs that were resumed on the way, oldest first: each one's `run`, and its `updates` at that point |
//! | `id`, `shards` | The id in the shards' names, and how many there are |
//! | `seed` (2) | The seed of the run's random numbers. If it is missing, a resumed run keeps its own |
//! | `position`, `skipped_in_a_row` | The number of the last step, counting skipped ones, and how many of the last were skipped |
//! | `loss_unit` (2) | The power of two that scales the losses of a model that communicates |
//! | `data` | `samples`, `global_batch`, `batches_per_step`, `seed` and `shuffle`, or null if the last step did not use `Batches`. `shuffle` is `feistel`, or `fisher_yates`, as it is when absent. For a stream (2), `samples` counts its shards, and `stream` has `readers`, `shuffle_window` and `epochs` |
//! | `shard_lengths` (2) | Pairs of a stream's shard that was read to its end and its number of samples |
//! | `loss_scale` (2) | Under `f16`, its `factor` and `updates_since_change` |
//! | `learning_rate` (2) | The one that the program has set, or null |
//! | `trained` (2) | The names of the trained weights if the program has changed the model, or null |
//! | `metric` (2) | `{"min": x}`, `{"max": x}` or null |
//! | `trainers` (2) | For each further trainer, an object with the members from `run` on. The shards have its tensors under `trainers/INDEX/`, counted from 0 |
//! | `schedule` | The scheduler's scalars, each a type and a value: `"f64 0.05"`, `"u64 3"`, `"i64 -1"` or `"bool true"` |
//! | `first_schedule` (2) | The same, before the first step |
//! | `optimizer` | The same for each parameter that has any state |
//! | `algorithms` (2) | `"Adam"`, `"AdamW"`, `"SGD"` or `"Muon"`, for each parameter whose state has the fields of two of them |
//! | `states` (2) | For each rank, the first rank that has the same state of your own, or null if it has set none. It is empty if no rank has |
//! | `tensors` | For each name: a safetensors `dtype`, the whole `shape`, its `parts`, and `export_transposed` if Burn's records hold the transpose |
//!
//! A part has a `shard`, a `start` and a `shape` within the whole tensor, and the `xxh3` of its
//! bytes. It is stored in that shard under the tensor's name. The parts cover each value once, so
//! replicas are stored once. Checksums are 64-bit XXH3 with seed 0, in hexadecimal. They detect
//! damage, but not forgery.
//!
//! A position in the data means the same samples in every release, since the shuffle depends on no
//! library's random numbers. The states of the optimizer and the schedule are stored under the
//! names of Burn's fields, which the tests pin for each of Burn's own.
//!
//! ## The tensors
//!
//! | Tensor | Contents |
//! |---|---|
//! | `model/NAME` | A parameter or running statistic, by its path, such as `blocks.0.norm.gamma`. Tied weights are there under each name |
//! | `optimizer/NAME/FIELD` | Its state, under the names of the optimizer's fields, such as `momentum.moment_1`. Tied weights have it under the first name |
//! | `ema/NAME` (2) | The moving average of a trained weight |
//! | `losses` | `F64`: one for each update |
//! | `buckets/RANK` (2) | In CBOR, the order, number and spacing of that rank's gradients in backward, and the order of its sharded blocks. They decide the last bits of the sums |
//! | `outer/weights/NAME`, `outer/momentum/NAME` (2) | DiLoCo's global weights and outer momentum, in `F32` |
//! | `statistics/NAME` (2) | A running statistic of a half type, in the `F32` that the trainer averages it in |
//! | `state`, and `state/RANK` (2) | `U8`: your own state on rank 0, and on each other rank that `states` names. It is CBOR, in which the tag `0x536f6d65` marks a `Some` whose content is null or has that tag. Version 1 has only `state` |

mod background;
mod calls;
mod checkpoints;
mod draft;
mod export;
mod find;
mod history;
mod joint;
mod lock;
mod losses;
mod marker;
mod other;
mod pretrained;
mod publish;
mod reserve;
mod room;
mod save;

pub use checkpoints::Checkpoints;
pub use export::{export, export_ema};
pub use find::{best, newest};
pub use joint::JointCheckpoints;
pub use pretrained::{Pretrained, Source};
pub use publish::Export;

pub use crate::state_dict::metric::Metric;
