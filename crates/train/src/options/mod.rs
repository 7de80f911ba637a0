mod diloco;

use std::time::Duration;

use burnring_core::{CommError, CommResult, ErrorKind};

use crate::agreement::Fact;
use crate::precision::Precision;
use crate::sharding::Zero;
pub use diloco::Diloco;

/// Options for [`Trainer::with_options`](crate::Trainer::with_options), the same on every rank.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TrainerOptions {
    pub(crate) clip_norm: Option<f64>,
    pub(crate) bucket_bytes: Option<usize>,
    pub(crate) bf16_gradients: bool,
    pub(crate) max_skipped_steps: u64,
    pub(crate) grace: Option<Duration>,
    pub(crate) share_updates: Option<bool>,
    pub(crate) zero: Option<Zero>,
    pub(crate) repeated_layers: bool,
    pub(crate) precision: Precision,
    pub(crate) ema: Option<f64>,
    pub(crate) diloco: Option<Diloco>,
}

impl Default for TrainerOptions {
    fn default() -> Self {
        Self {
            clip_norm: None,
            bucket_bytes: None,
            bf16_gradients: false,
            max_skipped_steps: 100,
            grace: None,
            share_updates: None,
            zero: None,
            repeated_layers: false,
            precision: Precision::F32,
            ema: None,
            diloco: None,
        }
    }
}

impl TrainerOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Scales the averaged gradients down so that their L2 norm, taken over all parameters, is at
    /// most `max_norm`. By default nothing is clipped.
    ///
    /// Clipping that is set on a Burn optimizer also works, for each tensor on its own.
    #[must_use]
    pub fn clip_norm(mut self, max_norm: f64) -> Self {
        self.clip_norm = Some(max_norm);
        self
    }

    /// Sends gradients in messages of about this size. Smaller ones start earlier in backward, and
    /// larger ones cost less per byte. The default is 1/32 of all gradients, kept between
    /// 256 KiB and 25 MiB.
    ///
    /// Each step expects every weight to be used as often as in the step before. If a weight is
    /// used more often, the extra part is summed after backward. If it is used less often, its
    /// bucket and all later ones wait for the end of backward. Either costs time, and changes
    /// nothing else.
    ///
    /// A bucket in flight is a second copy of its gradients. So while two or more with 64 MiB
    /// together are in flight, the next one waits, and backward goes on.
    #[must_use]
    pub fn bucket_bytes(mut self, bytes: usize) -> Self {
        self.bucket_bytes = Some(bytes);
        self
    }

    /// Sends and sums the gradients as `bf16`, which halves their traffic on a slow link and leaves
    /// them 8 significant bits. The optimizer gets them in the weights' type. Running statistics and
    /// the gradients of `f64` weights keep their precision.
    ///
    /// Each addition rounds, so the error grows with the number of ranks. All ranks still get the
    /// same bits. For a GPU that has no `bf16`, the host converts.
    #[must_use]
    pub fn bf16_gradients(mut self, is_on: bool) -> Self {
        self.bf16_gradients = is_on;
        self
    }

    /// Allows this many skipped steps in a row, and makes the next one an error. The default is
    /// 100. With 0, the first batch that fails to load ends training.
    #[must_use]
    pub fn max_skipped_steps(mut self, count: u64) -> Self {
        self.max_skipped_steps = count;
        self
    }

    /// Turns SIGTERM, SIGUSR1, a first Ctrl-C or a hang-up on any one rank into a stop of all ranks
    /// after the same step: see [`Trainer::is_preempted`](crate::Trainer::is_preempted). Unix only.
    ///
    /// A process that still runs `grace` after its signal is ended by that signal, so allow for a
    /// step and for saving. This holds for the rest of the process's life.
    ///
    /// The stop comes after the step that is under way or the next one, since the request travels
    /// in messages that each step sends anyway. Signals are caught from the time that the trainer
    /// is made, and end the process before that. A second Ctrl-C ends it at once, and under `nohup`
    /// a hang-up stays ignored. From the signal on, `println!` does not panic if the terminal or
    /// the reader of the pipe has gone.
    ///
    /// This is the one option that may differ between ranks.
    #[must_use]
    pub fn stop_on_signal(mut self, grace: Duration) -> Self {
        self.grace = Some(grace);
        self
    }

    /// Says whether each parameter and running statistic takes its new value from one rank, so that
    /// replicas that round differently stay the same. It costs one more transfer of the weights in
    /// each step.
    ///
    /// By default that is done where the ranks differ in Burn's backend, the model of their GPU or
    /// the architecture of their processor.
    ///
    /// An elastic job looks again when ranks join, and never stops sharing once it has begun. On a
    /// mesh, only the weights whose holders have unlike devices are sent. Turn it on yourself if
    /// copies drift apart all the same, as they may with different drivers, or with an optimizer
    /// that sums over a tensor on different numbers of threads.
    ///
    /// Until the transfer is done, each rank also keeps its former weights and optimizer state, to
    /// return to if the step fails. Every rank still runs its optimizer on all parameters, so any
    /// rank can save that state, though its last bits differ between ranks.
    #[must_use]
    pub fn share_updates(mut self, is_shared: bool) -> Self {
        self.share_updates = Some(is_shared);
        self
    }

    /// Divides the optimizer's state and the gradients among the ranks. The result stays the same up
    /// to rounding.
    ///
    /// ```
    /// # use burnring_train::{TrainerOptions, sharding::Zero};
    /// let options = TrainerOptions::default().zero(Zero::Gradients);
    /// ```
    #[must_use]
    pub fn zero(mut self, stage: Zero) -> Self {
        self.zero = Some(stage);
        self
    }

    /// Lets the stages of a pipeline start different weights from the same random values, or all
    /// hold the same list of layers, which ties them. By default both are refused as mistakes.
    #[must_use]
    pub fn repeated_layers(mut self, are_meant: bool) -> Self {
        self.repeated_layers = are_meant;
        self
    }

    /// Runs forward and backward in a 16-bit type, under any strategy. The loss function and
    /// [`evaluate`](crate::Trainer::evaluate) get a copy of the model in that type, and sharded blocks
    /// gather it. The trained weights, the optimizer's state and the sums of gradients are `f32`, and
    /// checkpoints hold those.
    ///
    /// Cast the model's float inputs with [`autocast`](crate::autocast), and run its norms
    /// [`in_f32`](crate::in_f32). Cast its output to `f32` before a loss or a score, unless
    /// [`step_planned`](crate::Trainer::step_planned) has. Under [`Precision::F16`] the loss is scaled, and a step whose gradients
    /// overflow is skipped and halves the scale.
    ///
    /// The scale is the same on all ranks, starts at 65,536, and doubles after 2,000 updates in a
    /// row. Checkpoints hold it. A step that halves it gives no warning, and does not count towards
    /// [`max_skipped_steps`](Self::max_skipped_steps). A device that lacks the type is an error at
    /// the start.
    ///
    /// | Value | Type |
    /// |---|---|
    /// | Weights in the passes, activations, and what FSDP gathers or stages and split layers send | `bf16` or `f16`. Weights that are `f64` or quantized stay so |
    /// | Trained weights between steps, the optimizer's state, running statistics, and what ZeRO gathers | `f32`. Trained weights that were built in 16 bits are widened at the start |
    /// | Sums of gradients over a weight's uses, batches and ranks | `f32`, unless [`bf16_gradients`](Self::bf16_gradients) is set |
    /// | The softmax of a plan's attention, the gradient of its embedding, and `SyncBatchNorm` | `f32` |
    /// | The inputs of a plan's layers | They are cast to the type of the layer's weights |
    /// | Burn's own norms, softmax and losses | That of their input |
    #[must_use]
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Keeps an exponential moving average of the trained weights, which moves `1 - decay` of the way to
    /// them after each update. Checkpoints hold it. See [`Trainer::ema_model`](crate::Trainer::ema_model).
    ///
    /// The average starts as the weights after the first update, and is kept in `f32`. Under FSDP a
    /// rank keeps the average of its own rows, and under ZeRO that of all weights. Frozen weights
    /// and running statistics are not averaged.
    #[must_use]
    pub fn ema(mut self, decay: f64) -> Self {
        self.ema = Some(decay);
        self
    }

    /// Lets the replicas along the data axis train apart, and synchronise only now and then. See [`Diloco`].
    #[must_use]
    pub fn diloco(mut self, diloco: impl Into<Option<Diloco>>) -> Self {
        self.diloco = diloco.into();
        self
    }

    pub(crate) fn facts(&self) -> Vec<Fact> {
        let shown = |value: Option<String>| value.unwrap_or_else(|| "not set".to_owned());
        vec![
            Fact::new("clip_norm", shown(self.clip_norm.map(|norm| norm.to_string()))),
            Fact::new("bucket_bytes", shown(self.bucket_bytes.map(|bytes| bytes.to_string()))),
            Fact::new("bf16_gradients", self.bf16_gradients),
            Fact::new("max_skipped_steps", self.max_skipped_steps),
            Fact::new("share_updates", shown(self.share_updates.map(|is| is.to_string()))),
            Fact::new("zero", shown(self.zero.map(|stage| format!("{stage:?}")))),
            Fact::new("repeated_layers", self.repeated_layers),
            Fact::new("precision", self.precision),
            Fact::new("diloco", shown(self.diloco.map(|diloco| format!("{diloco:?}")))),
            Fact::new("ema", shown(self.ema.map(|decay| decay.to_string()))),
        ]
    }

    pub(crate) fn check(&self) -> CommResult<()> {
        let problem = match (self.clip_norm, self.ema) {
            (Some(norm), _) if norm.is_nan() || norm <= 0.0 => {
                format!("clip_norm is {norm}, but it must be above 0")
            }
            (_, Some(decay)) if !(0.0..1.0).contains(&decay) => {
                format!("the decay of ema is {decay}, but it must be at least 0 and below 1")
            }
            _ => return self.diloco.as_ref().map_or(Ok(()), Diloco::check),
        };
        Err(CommError::new(ErrorKind::InvalidCall, problem))
    }
}
