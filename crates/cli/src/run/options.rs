//! The flags of `burnring run`, with torchrun's spellings.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use burnring_control::MAX_WORLD_SIZE;

use super::cores::usable_cores;

const ELASTIC: &str = "Elastic jobs";
const SEVERAL_HOSTS: &str = "Several hosts";

#[derive(clap::Parser)]
pub(crate) struct Options {
    /// Ranks to start on this host: a number, or `cpu` for one per core [default: 1]
    #[arg(short = 'n', long = "nproc-per-node", aliases = ["nproc_per_node", "nproc", "np", "ranks"])]
    #[arg(value_name = "N", value_parser = ranks_per_host)]
    ranks_per_host: Option<usize>,

    /// Let the ranks write straight to the terminal, for progress bars and JSON
    #[arg(long)]
    pub(super) no_prefix: bool,

    /// Also keep each rank's output in a file in this folder
    #[arg(long, alias = "log_dir", value_name = "DIR")]
    pub(super) log_dir: Option<PathBuf>,

    /// Let every rank run on any core
    #[arg(long)]
    pub(super) no_bind: bool,

    /// How long a rank has to exit after a signal, unless it has asked for longer to save
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    #[arg(aliases = ["shutdown-timeout", "shutdown_timeout"])]
    pub(super) grace: Duration,

    /// Add no summary when ranks fail with an exit code, since they have said why themselves
    #[arg(long)]
    pub(super) no_summary: bool,

    /// Keep a line in this file for each running rank, with its number and its process id
    #[arg(long, alias = "pid_file", value_name = "FILE")]
    pub(super) pid_file: Option<PathBuf>,

    /// Go on after a rank fails, while this many remain [default: $BURNRING_MIN_RANKS, or all]
    #[arg(long, alias = "min_ranks", value_name = "M", value_parser = count)]
    #[arg(help_heading = ELASTIC)]
    pub(super) min_ranks: Option<usize>,

    /// Replace this host's failed ranks with processes that join the job, this many times in all
    #[arg(long, alias = "max_restarts", value_name = "K", default_value = "0")]
    #[arg(help_heading = ELASTIC)]
    pub(super) max_restarts: usize,

    /// Hosts in the job [default: 1]
    #[arg(long, value_name = "N", value_parser = hosts)]
    #[arg(help_heading = SEVERAL_HOSTS)]
    nnodes: Option<usize>,

    /// This host's number, from 0 [default: $NODE_RANK, or 0]
    #[arg(long, alias = "node_rank", value_name = "N", help_heading = SEVERAL_HOSTS)]
    pub(super) node_rank: Option<usize>,

    /// Name or address of node 0 [default: $MASTER_ADDR; node 0 finds its own]
    #[arg(long, alias = "master_addr", value_name = "HOST", help_heading = SEVERAL_HOSTS)]
    pub(super) master_addr: Option<String>,

    /// Port where the ranks meet [default: $MASTER_PORT, or 29500; on one host, a free port]
    #[arg(long, alias = "master_port", value_name = "PORT", help_heading = SEVERAL_HOSTS)]
    pub(super) master_port: Option<u16>,

    /// File with the job's secret; node 0 creates it if it is missing [default: $BURNRING_TOKEN]
    #[arg(long, alias = "token_file", value_name = "FILE", help_heading = SEVERAL_HOSTS)]
    pub(super) token_file: Option<PathBuf>,

    /// Network interface to use: a name or a subnet [default: $BURNRING_IFNAME]
    #[arg(long, alias = "interface", value_name = "NAME", help_heading = SEVERAL_HOSTS)]
    pub(super) ifname: Option<String>,

    /// Ports that the ranks may listen on, such as 50000-50100 [default: $BURNRING_PORT_RANGE]
    #[arg(long, alias = "port_range", value_name = "FROM-TO", help_heading = SEVERAL_HOSTS)]
    pub(super) port_range: Option<String>,

    #[command(flatten)]
    pub(super) torchrun: Torchrun,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(super) command: Vec<OsString>,
}

impl Options {
    pub(super) fn ranks_per_host(&self) -> usize {
        self.ranks_per_host.unwrap_or(1)
    }

    pub(super) fn nnodes(&self) -> usize {
        self.nnodes.unwrap_or(1)
    }

    /// Fills in what no flag gave from torchrun's variables, by which Kubeflow describes a job.
    pub(super) fn with_torchrun_variables(mut self) -> Result<Self> {
        fill(&mut self.ranks_per_host, "PET_NPROC_PER_NODE", "-n", ranks_per_host)?;
        let is_inherited = self.nnodes.is_none();
        if !self.torchrun.standalone {
            fill(&mut self.nnodes, "PET_NNODES", "--nnodes", hosts)?;
        }
        if self.nnodes() > 1 {
            fill(&mut self.node_rank, "PET_NODE_RANK", "--node-rank", str::parse)?;
            fill(&mut self.master_addr, "PET_MASTER_ADDR", "--master-addr", str::parse)?;
            fill(&mut self.master_port, "PET_MASTER_PORT", "--master-port", str::parse)?;
            ensure!(
                !is_inherited || self.node_rank.is_some() || variable("NODE_RANK").is_some(),
                "PET_NNODES is {}, but PET_NODE_RANK is not set: give --node-rank, or the \
                 PyTorchJob a Master",
                self.nnodes()
            );
        }
        Ok(self)
    }
}

fn fill<T, E: std::fmt::Display>(
    option: &mut Option<T>,
    name: &str,
    flag: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<()> {
    if let Some(text) = variable(name).filter(|_| option.is_none()) {
        let unusable = |why| anyhow!("cannot use {name}={text:?} in place of {flag}: {why}");
        *option = Some(parse(&text).map_err(unusable)?);
    }
    Ok(())
}

/// Flags that exist so that a torchrun command line works as it stands.
#[derive(clap::Args)]
pub(super) struct Torchrun {
    #[arg(long, hide = true)]
    pub(super) standalone: bool,

    #[arg(long, alias = "rdzv_endpoint", hide = true, conflicts_with = "master_addr")]
    pub(super) rdzv_endpoint: Option<String>,

    #[arg(long, alias = "rdzv_backend", hide = true, value_parser = ["static", "c10d"])]
    pub(super) rdzv_backend: Option<String>,

    #[arg(long, alias = "rdzv_id", hide = true)]
    pub(super) rdzv_id: Option<String>,

    /// Unused, because an exit is noticed at once.
    #[arg(long = "monitor-interval", alias = "monitor_interval", hide = true)]
    _monitor_interval: Option<f64>,

    #[arg(long = "no-python", alias = "no_python", hide = true)]
    _no_python: bool,
}

/// Says what to do instead, if `flag` is one of torchrun's that has no counterpart here.
pub(crate) fn refusal(flag: &str) -> Option<String> {
    let advice = match flag.replace('_', "-").as_str() {
        "-m" | "--module" | "--run-path" | "--start-method" => "give the whole command after `--`",
        "-r" | "--redirects" | "-t" | "--tee" | "--logs-specs" => {
            "use --log-dir alone, which keeps each rank's output and shows it too"
        }
        "--role" | "--local-ranks-filter" => {
            "each line starts with its rank, so filter the output instead"
        }
        "--rdzv-conf" => "set BURNRING_CONNECT_TIMEOUT to change how long the ranks wait to meet",
        "--signals-to-handle" => "all of them are forwarded to the ranks",
        "--local-addr" => "choose the network with --ifname",
        "--numa-binding" => "the cores are divided in order of socket, unless you pass --no-bind",
        _ => return None,
    };
    Some(format!("torchrun's {flag} is not supported: {advice}"))
}

pub(crate) fn ranks_per_host(text: &str) -> Result<usize, String> {
    match text.trim() {
        "cpu" => Ok(usable_cores()),
        "p" => Err("mpirun's -np is -n here".into()),
        "auto" | "gpu" | "xpu" => Err("devices are not counted: give a number, or `cpu`".into()),
        number => count(number),
    }
}

fn hosts(text: &str) -> Result<usize, String> {
    match text.split_once(':') {
        None => count(text),
        Some((least, most)) if least == most => count(least),
        Some(_) => Err("the number of hosts is fixed: give one number, and see --min-ranks".into()),
    }
}

fn count(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| (1..=MAX_WORLD_SIZE).contains(number));
    number.ok_or_else(|| format!("give a number from 1 to {MAX_WORLD_SIZE}"))
}

pub(crate) fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().trim_end_matches('s').parse().ok();
    let number = number.filter(|number| (0.0..=86_400.0).contains(number));
    number.map(Duration::from_secs_f64).ok_or_else(|| "give seconds from 0 to 86400".into())
}

/// An environment variable without the space around it. An empty one counts as unset.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
