//! Pipeline parallelism: each rank holds a run of the model's layers, and micro-batches flow
//! through them.
//!
//! [`Pipeline`] is a rank's stage, and [`Trainer::step_pipelined`](crate::Trainer::step_pipelined)
//! trains it. Every stage loads the batch, so masks and positions need not travel. Micro-batches
//! may differ in shape and in their number of tokens, and may be fewer than the stages. A step
//! follows the gradient of the mean over all samples, as one process would.
//!
//! Transfers run in the background. Frozen stages at the start of the pipeline keep no activations
//! and get no gradients. [`Pipeline::layers`] divides the layers evenly, but any other division
//! works too, and a stage may hold nothing.
//!
//! # Tied weights
//!
//! A weight that several stages hold under one name is tied, and so are its clones under other
//! names. If the last stage has `head` as a clone of its `table`, both are the first stage's
//! `table`. Stages recognise a tie only by a name that they share, so the last stage must keep
//! `table` even if it reads only `head`. A tied weight starts from the first holder's value, its
//! gradients are summed, and it counts once in the norm and in the optimizer's saved state.
//!
//! # Initial weights
//!
//! Burn draws a weight when it is first used. `Trainer::on_mesh` first gives each stage its own
//! stream of random numbers, so stages that were seeded alike draw different weights. It cannot
//! change weights that were drawn earlier, such as those of `Param::from_tensor`. For those, seed
//! each stage differently.
//!
//! # What a trainer refuses
//!
//! | Mistake | What to do |
//! |---|---|
//! | One name has another shape or type on two stages, or is frozen on only one | Build and freeze it alike, or use two fields |
//! | Two fields are clones on one stage and separate parameters on another | Make them clones on every stage, or on none |
//! | Two trainable weights on different stages start from the same random-looking values | Seed each stage differently, or tie them by name |
//! | Every stage holds the first element of one list, and no list has a `None`, so the stages' layers would be tied | Give each stage the whole model's list |
//!
//! If you mean one of the last two, as when you deepen a pretrained model with copies of its
//! layers, set [`repeated_layers`](crate::TrainerOptions::repeated_layers).
//!
//! # Failures
//!
//! | Event | In training | In `evaluate` and `forward` |
//! |---|---|---|
//! | A batch fails to load on one stage, or a tensor cannot be read | All ranks skip the step, with the cause in `Step::skipped` | All stages get the cause, and the pipeline stays usable |
//! | The stages have different numbers of batches or micro-batches | An error on all ranks | An error on all stages, and the pipeline stays usable |
//! | A closure returns another error | That error on all ranks | That error on all stages |
//! | A rank dies | An error on all ranks that names it. The weights are those of the last step | An error that names it |
//!
//! On a mesh with a `"tensor"` or `"sequence"` axis, other ranks may be waiting inside a layer. So
//! a tensor that fails in the middle of the schedule ends training on all ranks. Likewise, any
//! error of `evaluate` or `forward` ends the pipeline and the groups in which the stage's layers
//! have made collectives. A stage knows these groups only after it has run a pass, and never knows
//! a ring's. Ranks in a group that it does not know fail only when this rank exits, drops the mesh
//! or waits for them. To release them at once, call `evaluate` inside
//! [`Trainer::evaluate`](crate::Trainer::evaluate), which ends the groups of both axes.
//!
//! # Limits
//!
//! - A batch can be of any type, so the stages cannot compare theirs. They differ unnoticed if the
//!   dataset or the batcher uses a generator other than the device's, such as `rand::rng()`, or if
//!   you pass a Burn loader with several workers, whose order varies. Seed such a generator from
//!   the sample, and use a `DistributedSampler`.
//! - Unlike devices draw different numbers from one seed, so `step_pipelined` refuses a batcher
//!   that draws on them. With `step_pipelined_on` and `evaluate`, make the batch on one kind of
//!   device yourself.
//! - One float tensor passes between stages, with the same number of dimensions at each boundary.
//!   Concatenate if there are more. It stays on the GPU with NCCL, and otherwise travels through
//!   host memory on the native transports.
//! - Only the pipeline of a [plan](crate::plan) can be elastic.
//! - BatchNorm sees one micro-batch at a time.

mod inference;
mod interleaved;
mod link;
mod repeats;
mod schedule;
mod stages;
mod ties;
mod training;

pub use interleaved::Interleaved;
pub(crate) use repeats::check_repeats;
pub use stages::Pipeline;
pub(crate) use ties::tied_holdings;
