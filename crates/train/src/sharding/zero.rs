/// A stage for [`TrainerOptions::zero`](crate::TrainerOptions::zero). Each rank updates its rows of every
/// weight and sends them to the others.
///
/// Both stages work alike: a gradient is summed only on the rank that needs it, and freed during backward.
/// To keep whole gradients would cost traffic and memory, and nothing would read them.
///
/// `trainer.model()` stays whole. A rank still holds all its gradients while it accumulates
/// batches, and in the first two steps, in which the trainer learns their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Zero {
    /// ZeRO 1.
    #[doc(alias = "zero1")]
    OptimizerState,
    /// ZeRO 2.
    #[doc(alias = "zero2")]
    Gradients,
}
