//! The commands that start a job on this host.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

pub(crate) fn burnring_run(burnring: &Path, ranks: usize, flags: &[String]) -> Command {
    let mut command = Command::new(burnring);
    command.args(["run", "-n", &ranks.to_string(), "--no-prefix"]).args(flags).arg("--");
    command
}

/// Open MPI's settings are given as variables, which any other `mpirun` ignores.
pub(crate) fn mpirun(ranks: usize) -> Result<Command> {
    let mut command = Command::new("mpirun");
    command.args(["-n", &ranks.to_string()]);
    let threads = (std::thread::available_parallelism()?.get() / ranks).max(1).to_string();
    let defaults = [
        ("RAYON_NUM_THREADS", threads.as_str()),
        ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
        ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
        ("OMPI_MCA_hwloc_base_binding_policy", "none"),
        ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
        ("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe"),
    ];
    command.envs(defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none()));
    Ok(command)
}
