//! `burnring finetune`.

use std::process::ExitCode;

use anyhow::Result;

#[cfg(feature = "finetune")]
#[derive(clap::Args)]
pub(crate) struct Options {
    #[command(flatten)]
    ranks: crate::own_ranks::OwnRanks,

    #[command(flatten)]
    flags: burnring_finetune::Flags,
}

#[cfg(feature = "finetune")]
pub(crate) fn run(Options { ranks, flags }: Options) -> Result<ExitCode> {
    match ranks.to_start() {
        Some(ranks) => crate::own_ranks::start_with(ranks, &["--no-summary"]),
        None => {
            crate::allocator::keep_freed_memory();
            burnring_finetune::run(flags)
        }
    }
}

#[cfg(not(feature = "finetune"))]
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Options {
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    flags: Vec<std::ffi::OsString>,
}

#[cfg(not(feature = "finetune"))]
pub(crate) fn run(_: Options) -> Result<ExitCode> {
    anyhow::bail!(
        "`finetune` needs Burn, which this program was built without: install it with \
         `cargo install --path crates/cli --features finetune`"
    )
}
