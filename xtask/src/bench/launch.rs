//! Starts the ranks of a team, pinned and told where the harness finds things.

use std::ffi::OsString;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use super::contender::Contender;
use super::network::Network;
use super::programs::{Programs, mpi_tool};
use super::setups::Setup;
use super::team::Team;

/// What the teams of a stage have in common.
pub(super) struct Launcher<'a> {
    programs: &'a Programs,
    cores: &'a [usize],
    ranks: usize,
    /// The file that holds every rank's buffers. The harness gives it its length.
    arena: OwnedFd,
    buffer_bytes: usize,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(
        programs: &'a Programs,
        cores: &'a [usize],
        ranks: usize,
        largest_bytes: usize,
    ) -> Result<Self> {
        let arena = memfd_create("bench", MemfdFlags::CLOEXEC).context("cannot make a memfd")?;
        let buffer_bytes = largest_bytes.max(1).next_multiple_of(4096);
        Ok(Self { programs, cores, ranks, arena, buffer_bytes })
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.ranks > self.cores.len()
    }

    pub(super) fn start(&self, setup: Setup, network: &Network, timeout: Duration) -> Result<Team> {
        let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
        let variables = self.variables(folder.path(), network)?;
        let ranks = (0..self.ranks).map(|rank| self.rank(rank, &setup, network));
        let mut commands: Vec<Command> = ranks.collect();
        if setup.contender.is_mpi() {
            commands = vec![mpirun(setup.contender, &commands, network, folder.path())];
        }
        for command in &mut commands {
            command.envs(variables.clone()).envs(&setup.variables);
        }
        Team::start(setup, self.ranks, commands, folder, timeout)
    }

    fn variables(&self, folder: &Path, network: &Network) -> Result<Vec<(&str, OsString)>> {
        let (address, port) = network.meeting_place()?;
        let arena = format!("/proc/{}/fd/{}", std::process::id(), self.arena.as_raw_fd());
        Ok(vec![
            ("WORLD_SIZE", self.ranks.to_string().into()),
            ("MASTER_ADDR", address.to_string().into()),
            ("MASTER_PORT", port.to_string().into()),
            ("BENCH_ARENA", arena.into()),
            ("BENCH_BUFFER_BYTES", self.buffer_bytes.to_string().into()),
            ("BENCH_CROWDED", u8::from(self.is_crowded()).to_string().into()),
            ("BENCH_FOLDER", folder.into()),
            ("BENCH_HARNESS", self.programs.harness().into()),
            ("BENCH_INTERFACE", network.interface().into()),
            ("BURNRING_IFNAME", network.interface().into()),
            // No traffic leaves this machine, so the token need not be secret.
            ("BURNRING_TOKEN", "hosts-on-one-machine".into()),
        ])
    }

    /// Pinning from outside also pins the threads that a library starts.
    fn rank(&self, rank: usize, setup: &Setup, network: &Network) -> Command {
        let each = (self.cores.len() / self.ranks).max(1);
        let share = &self.cores[rank * each % self.cores.len()..][..each];
        let share = if setup.is_pinned { share } else { self.cores };
        let share: Vec<String> = share.iter().map(usize::to_string).collect();
        let mut command = network.command(rank, "env");
        command.args([&format!("RANK={rank}"), "taskset", "--cpu-list", &share.join(",")]);
        if setup.is_batch {
            command.args(["chrt", "--batch", "0"]);
        }
        command.args(self.programs.command_line(setup.contender));
        command
    }
}

fn mpirun(contender: Contender, ranks: &[Command], network: &Network, folder: &Path) -> Command {
    let mut mpirun = network.command(0, mpi_tool(contender, "mpirun"));
    if contender != Contender::Mpich {
        mpirun.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]);
    }
    for (index, rank) in ranks.iter().enumerate() {
        mpirun.args((index > 0).then_some(":")).args(["-n", "1"]);
        mpirun.arg(rank.get_program()).args(rank.get_args());
    }
    let of_open_mpi = ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include"];
    for name in of_open_mpi.into_iter().chain(["UCX_NET_DEVICES", "FI_TCP_IFACE"]) {
        mpirun.env(name, network.interface());
    }
    if matches!(network, Network::Switched(_)) {
        // A rank calls mpirun over loopback unless told otherwise, and has one of its own here.
        for component in ["base", "tcp"] {
            mpirun.env(format!("PMIX_MCA_ptl_{component}_if_include"), network.interface());
            mpirun.env(format!("PMIX_MCA_ptl_{component}_remote_connections"), "1");
        }
    }
    mpirun.env("TMPDIR", folder);
    mpirun
}
