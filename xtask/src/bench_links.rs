//! `cargo xtask bench-links`: what encryption and distance cost an all-reduce.

use std::path::{Path, PathBuf};
use std::process::{Child, ExitCode, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xtask::Hosts;

use crate::cargo;

const MIB: usize = 1 << 20;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// How many ranks to run
    #[arg(short = 'n', long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(2..=16))]
    ranks: u8,

    /// How many times each is timed, with and without encryption in turn
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,

    /// Only the networks whose name has this text
    #[arg(long, default_value = "")]
    only: String,

    /// A `link-timer` that is built already
    #[arg(long, hide = true)]
    timer: Option<PathBuf>,
}

struct Network {
    name: &'static str,
    is_one_host: bool,
    megabits: Option<u64>,
    round_trip: Duration,
    has_large_buffers: bool,
    sizes: &'static [usize],
}

const NEAR: Network = Network {
    name: "namespaces, no limit",
    is_one_host: false,
    megabits: None,
    round_trip: Duration::ZERO,
    has_large_buffers: false,
    sizes: &[8, MIB, 64 * MIB],
};
const FAR: Network = Network { round_trip: Duration::from_millis(100), ..NEAR };

const NETWORKS: [Network; 6] = [
    Network { name: "loopback", is_one_host: true, ..NEAR },
    NEAR,
    Network { name: "1 Gbit/s", megabits: Some(1000), sizes: &[64 * MIB], ..NEAR },
    Network { name: "100 Mbit/s, 100 ms", megabits: Some(100), sizes: &[64 * MIB], ..FAR },
    Network {
        name: "1 Gbit/s, 100 ms, default buffers",
        megabits: Some(1000),
        sizes: &[128 * MIB],
        ..FAR
    },
    Network {
        name: "1 Gbit/s, 100 ms, large buffers",
        megabits: Some(1000),
        has_large_buffers: true,
        sizes: &[512 * MIB],
        ..FAR
    },
];

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let chosen = Vec::from_iter(NETWORKS.iter().filter(|it| it.name.contains(&options.only)));
    ensure!(!chosen.is_empty(), "no network has {:?} in its name", options.only);
    let [timer] = match &options.timer {
        Some(timer) => [timer.clone()],
        None => cargo::build(&["burnring-bench-worker"], ["link-timer"])?,
    };
    let ranks = f64::from(options.ranks);
    println!("All-reduce on {ranks} ranks. Times in ms are round trips, which a relay adds.");
    println!(
        "A share is of the link's rate, in which the headers of TCP, IP and Ethernet take 4.4%.\n"
    );
    println!(
        "| Network | Bytes | In the clear | Encrypted | Ratio | Share, in the clear | Share, encrypted |"
    );
    println!("|---|---|---|---|---|---|---|");
    for network in chosen {
        for (bytes, [clear, encrypted]) in network.time(&timer, options)? {
            let bits = 8.0 * bytes as f64 * 2.0 * (ranks - 1.0) / ranks;
            let [clear_share, encrypted_share] = [clear, encrypted].map(|time| {
                let share = |megabits| 100.0 * bits / time.as_secs_f64() / (megabits as f64 * 1e6);
                network.megabits.map(|it| format!("{:.1}%", share(it))).unwrap_or_default()
            });
            let size =
                if bytes < MIB { format!("{bytes} B") } else { format!("{} MiB", bytes / MIB) };
            let (name, ratio) = (network.name, encrypted.div_duration_f64(clear));
            println!(
                "| {name} | {size} | {clear:.2?} | {encrypted:.2?} | {ratio:.2} | {clear_share} | {encrypted_share} |"
            );
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Network {
    fn make(&self, ranks: usize) -> Result<Hosts> {
        let hosts =
            Hosts::with_round_trip(if self.is_one_host { 1 } else { ranks }, self.round_trip)?;
        if let Some(megabits) = self.megabits {
            hosts.limit_rate(megabits * 1_000_000)?;
        }
        if self.has_large_buffers {
            for name in ["tcp_rmem", "tcp_wmem"] {
                hosts.set_ipv4_option(name, "4096\t131072\t67108864")?;
            }
            hosts.set_ipv4_option("tcp_slow_start_after_idle", "0")?;
        }
        Ok(hosts)
    }

    /// For each size, the time in the clear and with encryption.
    fn time(&self, timer: &Path, options: &Options) -> Result<Vec<(usize, [Duration; 2])>> {
        let ranks = usize::from(options.ranks);
        let hosts = self.make(ranks)?;
        let start = |rank: usize| {
            let mut command = hosts.command(rank % hosts.count(), timer);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string());
            command.env("MASTER_ADDR", Hosts::address(0).to_string()).env_remove("BURNRING_IFNAME");
            // No traffic leaves this machine, so the token need not be secret.
            command.env("BURNRING_TOKEN", "hosts-on-one-machine").env("BURNRING_TRANSPORT", "tcp");
            command.arg(options.rounds.to_string()).args(self.sizes.iter().map(usize::to_string));
            command.stdout(Stdio::piped()).spawn()
        };
        let ranks: Vec<Child> =
            (0..ranks).map(start).collect::<Result<_, _>>().context("cannot start a rank")?;
        let outputs =
            ranks.into_iter().map(Child::wait_with_output).collect::<Result<Vec<_>, _>>()?;
        ensure!(outputs.iter().all(|it| it.status.success()), "a rank failed on {}", self.name);
        let times = str::from_utf8(&outputs[0].stdout)?.split_whitespace();
        let times = times
            .map(|it| it.parse().map(Duration::from_secs_f64))
            .collect::<Result<Vec<_>, _>>()?;
        Ok(self.sizes.iter().copied().zip(times.as_chunks().0.iter().copied()).collect())
    }
}
