//! `cargo xtask bench-diloco`: the demo on 4 distant hosts with DiLoCo, beside data parallelism.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use xtask::Hosts;

use crate::cargo;
use crate::workspace::Workspace;

const REPLICAS: usize = 4;
const BITS_PER_SECOND: u64 = 50_000_000;
const ROUND_TRIP: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The demo's flags for both runs
    #[arg(
        long,
        value_name = "FLAGS",
        default_value = "--layers 2 --width 48 --steps 2400",
        allow_hyphen_values = true
    )]
    demo: String,

    /// Its further flags for DiLoCo
    #[arg(
        long,
        value_name = "FLAGS",
        default_value = "--sync-every 48 --sync-bits 4",
        allow_hyphen_values = true
    )]
    diloco: String,

    /// Kill no replica, and let none join
    #[arg(long)]
    undisturbed: bool,

    /// A demo that is built already
    #[arg(long, hide = true)]
    program: Option<PathBuf>,
}

/// The demo's own figures, and those of its job.
#[derive(Deserialize)]
struct Run {
    held_out_loss: f64,
    waiting: f64,
    #[serde(skip)]
    bytes: u64,
    #[serde(skip)]
    time: Duration,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let [demo] = match &options.program {
        Some(program) => [program.clone()],
        None => cargo::build(&["burnring-gpt", "burnring-cli", "xtask-trainee"], ["burnring-gpt"])?,
    };
    let folder = tempfile::tempdir()?;
    write_texts(folder.path())?;
    let job = |hosts, flags| Job { demo: &demo, folder: folder.path(), hosts, flags };

    // Its loss and its bytes do not depend on the link, and over the slow one it would take far longer.
    let plain = job(Hosts::new(REPLICAS)?, options.demo.clone()).run(false)?;
    let distant = Hosts::with_round_trip(REPLICAS + 1, ROUND_TRIP)?;
    distant.limit_rate(BITS_PER_SECOND)?;
    let rare =
        job(distant, format!("{} {}", options.demo, options.diloco)).run(!options.undisturbed)?;

    println!(
        "\n| {REPLICAS} replicas | Link | Sent | Held-out loss | Computing | Time |\n|---|---|---|---|---|---|"
    );
    let slow = format!("{} Mbit/s, {ROUND_TRIP:?}", BITS_PER_SECOND / 1_000_000);
    for (name, link, run) in [("Data parallelism", "No limit", &plain), ("DiLoCo", &*slow, &rare)] {
        let (megabytes, computing) = (run.bytes as f64 / 1e6, 100.0 * (1.0 - run.waiting));
        println!(
            "| {name} | {link} | {megabytes:.0} MB | {:.3} | {computing:.1}% | {:.0?} |",
            run.held_out_loss, run.time
        );
    }
    let (saving, excess) =
        (plain.bytes as f64 / rare.bytes as f64, rare.held_out_loss / plain.held_out_loss - 1.0);
    let verdict = |is_met| if is_met { "" } else { "  MISSED" };
    println!("\n{saving:.0} times less traffic (target: 100){}", verdict(saving >= 100.0));
    println!(
        "{:.1}% of the time computing (target: 90%){}",
        100.0 * (1.0 - rare.waiting),
        verdict(rare.waiting <= 0.1)
    );
    println!(
        "{:+.1}% in held-out loss (target: within 3%){}",
        100.0 * excess,
        verdict(excess <= 0.03)
    );
    Ok(ExitCode::SUCCESS)
}

/// The checkout's own Rust, of which one file in 25 is held out.
fn write_texts(folder: &Path) -> Result<()> {
    let root = Workspace::read()?.root;
    let files =
        cargo::read(Command::new("git").args(["ls-files", "crates/*.rs"]).current_dir(&root))?;
    let mut texts = [Vec::new(), Vec::new()];
    for (index, file) in files.lines().enumerate() {
        texts[usize::from(index % 25 == 0)].extend(fs::read(root.join(file))?);
    }
    ["training", "held-out"]
        .into_iter()
        .zip(texts)
        .try_for_each(|(name, text)| Ok(fs::write(folder.join(name), text)?))
}

struct Job<'a> {
    demo: &'a Path,
    folder: &'a Path,
    hosts: Hosts,
    flags: String,
}

/// It ends with the benchmark.
struct Rank(Child);

impl Job<'_> {
    /// If it `is_disturbed`, the last replica is killed half-way, and a new one joins from another host.
    fn run(&self, is_disturbed: bool) -> Result<Run> {
        let (start, output) = (Instant::now(), self.folder.join("output"));
        let founder = |rank: usize| {
            let mut command = self.command(rank);
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", REPLICAS.to_string());
            if rank == 0 {
                command.stdout(File::create(&output)?).stderr(Stdio::piped());
            }
            Ok(Rank(command.spawn()?))
        };
        let mut ranks = (0..REPLICAS).map(founder).collect::<Result<Vec<_>>>()?;
        let mut awaits_loss = is_disturbed;
        for line in BufReader::new(ranks[0].0.stderr.take().expect("it is piped")).lines() {
            let line = line?;
            eprintln!("{line}");
            if awaits_loss && is_past_half(&line) == Some(true) {
                awaits_loss = false;
                ranks.pop();
                ranks.push(Rank(self.command(REPLICAS).env("BURNRING_JOIN", "1").spawn()?));
            }
        }
        for Rank(rank) in &mut ranks {
            ensure!(rank.wait()?.success(), "a rank has failed");
        }
        let (time, output) = (start.elapsed(), fs::read_to_string(output)?);
        let run = serde_json::from_str(output.lines().last().context("the demo printed nothing")?)?;
        Ok(Run {
            bytes: (0..self.hosts.count()).map(|host| self.bytes_sent(host)).sum::<Result<_>>()?,
            time,
            ..run
        })
    }

    fn command(&self, host: usize) -> Command {
        let mut command = self.hosts.command(host, self.demo);
        command.args("--data training --held-out held-out --sample 0 --json".split(' '));
        command.args(self.flags.split_whitespace()).current_dir(self.folder);
        command.env("MASTER_ADDR", Hosts::address(0).to_string()).env_remove("BURNRING_IFNAME");
        // No traffic leaves this machine, so the token need not be secret.
        command.env("BURNRING_TOKEN", "hosts-on-one-machine").env("BURNRING_MIN_RANKS", "2");
        command.env("RAYON_NUM_THREADS", "1").env("BURNRING_TRACE_DIR", "off");
        command
    }

    /// By the count of the host's network interface, which has headers and heartbeats too.
    fn bytes_sent(&self, host: usize) -> Result<u64> {
        let link = cargo::read(self.hosts.command(host, "ip").args([
            "-json",
            "-statistics",
            "link",
            "show",
            "eth0",
        ]))?;
        serde_json::from_str::<serde_json::Value>(&link)?[0]["stats64"]["tx"]["bytes"]
            .as_u64()
            .context("`ip` has no count")
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// For a line such as `step 50/600  loss 3.1`.
fn is_past_half(line: &str) -> Option<bool> {
    let (done, steps) = line.strip_prefix("step ")?.split(' ').next()?.split_once('/')?;
    Some(2 * done.parse::<u64>().ok()? >= steps.parse().ok()?)
}
