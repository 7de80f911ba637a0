//! What the harness needs to know of a plan.

use std::str::FromStr;

#[derive(Clone)]
pub(super) struct Mode {
    pub plan: String,
    /// The plan uses a multiple of this many ranks, and leaves the rest as spares.
    pub size: usize,
    /// Whether each `size` ranks have the whole state.
    pub has_replicas: bool,
}

impl Mode {
    pub(super) fn data_parallel() -> Self {
        Self { plan: "ddp".to_owned(), size: 1, has_replicas: true }
    }

    /// Whether the model is built anew for each set of ranks.
    pub(super) fn is_rebuilt(&self) -> bool {
        self.size > 1 || !self.has_replicas
    }

    /// How many of a job's `ranks` train.
    pub(super) fn training(&self, ranks: usize) -> usize {
        ranks - ranks % self.size
    }
}

impl FromStr for Mode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut mode = Self { plan: text.to_owned(), ..Self::data_parallel() };
        for entry in text.split(',').map(str::trim) {
            match entry
                .split_once('=')
                .map_or((entry, None), |(name, it)| (name, Some(it.parse::<usize>())))
            {
                ("ddp" | "data", None) | ("micro_batches" | "chunks" | "recompute", _) => {}
                ("zero" | "fsdp", None) => mode.has_replicas = false,
                ("zero" | "fsdp" | "tensor" | "pipeline", Some(Ok(size @ 1..=4))) => {
                    mode.size *= size
                }
                _ => {
                    return Err(format!(
                        "{entry:?} is not ddp, zero or fsdp, nor one of the last two, tensor or pipeline with =1 to =4"
                    ));
                }
            }
        }
        Ok(mode)
    }
}
