//! What to start: each rank's command, environment and cores.

use std::ops::Range;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, ensure};
use burnring_control::{Resolved, Settings};

use super::meeting::Meeting;
use super::options::variable;
use super::{Options, cores, token};

/// This host's share of a job, with everything decided and nothing started.
pub(super) struct Job {
    pub(super) options: Options,
    pub(super) settings: Resolved,
    pub(super) meeting: Meeting,
    token: Option<String>,
    core_shares: Vec<Vec<usize>>,
}

impl Job {
    pub(super) fn new(options: Options) -> Result<Self> {
        burnring_control::check_variable_names()?;
        let options = options.with_torchrun_variables()?;
        ensure!(
            !options.torchrun.standalone || options.nnodes() == 1,
            "--standalone means one host, but --nnodes is {}",
            options.nnodes()
        );
        let settings = settings(&options)?;
        let (least, all) = (options.min_ranks.unwrap_or(1), settings.world_size);
        ensure!(least <= all, "--min-ranks is {least}, but the job starts with {all}: raise -n");
        // The launcher has two pipes for each rank, as a rank has two sockets for each peer.
        burnring_control::reserve_descriptors(settings.world_size)?;
        let meeting = Meeting::new(&options, &settings)?;
        let token = token::choose(&options, &settings, meeting.node)?;
        let core_shares =
            if options.no_bind { Vec::new() } else { cores::divide(options.ranks_per_host()) };
        Ok(Self { options, settings, meeting, token, core_shares })
    }

    /// The ranks that run on this host.
    pub(super) fn ranks(&self) -> Range<usize> {
        let first = self.meeting.node * self.options.ranks_per_host();
        first..first + self.options.ranks_per_host()
    }

    pub(super) fn world_size(&self) -> usize {
        self.settings.world_size
    }

    pub(super) fn grace(&self) -> Duration {
        self.options.grace
    }

    /// The fewest ranks to go on with, if the job is elastic.
    pub(super) fn min_ranks(&self) -> Option<usize> {
        let all = (self.max_restarts() > 0).then_some(self.world_size());
        self.options.min_ranks.or(self.settings.min_ranks).or(all)
    }

    pub(super) fn max_restarts(&self) -> usize {
        self.options.max_restarts
    }

    pub(super) fn pid_file(&self) -> Option<&Path> {
        self.options.pid_file.as_deref()
    }

    pub(super) fn log_dir(&self) -> Option<&Path> {
        self.options.log_dir.as_deref()
    }

    pub(super) fn has_prefixes(&self) -> bool {
        !self.options.no_prefix
    }

    pub(super) fn omits_summary(&self) -> bool {
        self.options.no_summary
    }

    /// The cores that `rank` is bound to, if it is bound.
    pub(super) fn cores(&self, rank: usize) -> Option<&[usize]> {
        self.core_shares.get(rank - self.ranks().start).map(Vec::as_slice)
    }

    /// With a `receipt`, the process joins the running job and then creates that file.
    pub(super) fn command(&self, rank: usize, receipt: Option<&Path>) -> Command {
        let options = &self.options;
        let mut command = Command::new(&options.command[0]);
        command.args(&options.command[1..]);

        let numbers = [
            ("RANK", rank),
            ("WORLD_SIZE", self.world_size()),
            ("LOCAL_RANK", rank - self.ranks().start),
            ("LOCAL_WORLD_SIZE", options.ranks_per_host()),
            ("GROUP_RANK", self.meeting.node),
            ("MASTER_PORT", self.meeting.port.into()),
        ];
        command.envs(numbers.map(|(name, number)| (name, number.to_string())));
        command.env("MASTER_ADDR", &self.meeting.host).env("BURNRING_LAUNCHER", "burnring");
        let settings = [
            ("BURNRING_TOKEN", &self.token),
            ("BURNRING_IFNAME", &options.ifname),
            ("BURNRING_PORT_RANGE", &options.port_range),
            ("BURNRING_JOB_ID", &options.torchrun.rdzv_id),
        ];
        command.envs(settings.iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));

        command.envs(self.min_ranks().map(|least| ("BURNRING_MIN_RANKS", least.to_string())));
        match receipt {
            Some(receipt) => {
                command.env("BURNRING_JOIN", "1").env("BURNRING_JOIN_RECEIPT", receipt)
            }
            None => command.env_remove("BURNRING_JOIN_RECEIPT"),
        };
        if receipt.is_none() && options.nnodes() == 1 {
            command.env_remove("BURNRING_JOIN");
        }

        // Each rank gets the same number even if its share has a core more, because the order of a
        // parallel sum can depend on it.
        let threads = (cores::usable_cores() / options.ranks_per_host()).max(1);
        for name in ["RAYON_NUM_THREADS", "OMP_NUM_THREADS"] {
            if variable(name).is_none() {
                command.env(name, threads.to_string());
            }
        }

        if rank != 0 {
            command.stdin(Stdio::null());
        }
        if self.has_prefixes() || self.log_dir().is_some() {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}

/// Reads the settings as a rank will, so that a mistake is reported once and nothing is started.
fn settings(options: &Options) -> Result<Resolved> {
    let (ifname, ports) = (options.ifname.clone(), options.port_range.clone());
    let inherits_token = options.nnodes() > 1 && options.token_file.is_none();
    let inherits_min_ranks = options.min_ranks.is_none();
    let lookup = move |name: &str| match name {
        "BURNRING_IFNAME" if ifname.is_some() => ifname.clone(),
        "BURNRING_PORT_RANGE" if ports.is_some() => ports.clone(),
        "BURNRING_TOKEN_FILE" if !inherits_token => None,
        "BURNRING_MIN_RANKS" if !inherits_min_ranks => None,
        _ => variable(name).filter(|_| name.starts_with("BURNRING_")),
    };
    let world_size = options.nnodes() * options.ranks_per_host();
    Ok(Resolved::new(&Settings::new().rank(0).world_size(world_size).environment(lookup))?)
}
