//! The processes of one job, and what they have reported.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use xtask::Hosts;

use super::HEARTBEAT_TIMEOUT;
use super::audit::Audit;
use super::mode::Mode;
use super::protocol::{Event, Failure, Orders, Sabotage, Step, Task};

/// A wait for longer than this is a hang.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
pub(super) struct Stage<'a> {
    pub trainee: &'a Path,
    pub logs: &'a Path,
    pub mode: &'a Mode,
}

pub(super) struct Job<'a> {
    trainee: &'a Path,
    logs: PathBuf,
    pub mode: &'a Mode,
    hosts: Option<&'a Hosts>,
    port: u16,
    task: Task,
    min_ranks: Option<usize>,
    /// By name.
    pub processes: Vec<Process>,
    pub audit: Audit,
    /// `None` is the end of a process's output.
    news: Receiver<(usize, Option<String>)>,
    teller: Sender<(usize, Option<String>)>,
}

pub(super) struct Process {
    child: Child,
    pub host: usize,
    has_joined: bool,
    pub last_step: Option<Step>,
    /// How many steps it has reported since its group last changed in size, and when the second.
    pub streak: (u64, Option<SystemTime>),
    /// The round of each, when it made the call and when it had the error.
    pub mismatches: Vec<(u64, SystemTime, SystemTime)>,
    pub failure: Option<Failure>,
    pub exit: Option<ExitStatus>,
}

impl<'a> Job<'a> {
    /// Starts `ranks` processes, in turn on each of `hosts` or else on loopback.
    pub(super) fn start(
        stage: Stage<'a>,
        hosts: Option<&'a Hosts>,
        (ranks, min_ranks): (usize, Option<usize>),
        task: Task,
    ) -> Result<Self> {
        let (teller, news) = mpsc::channel();
        let mut job = Self {
            trainee: stage.trainee,
            mode: stage.mode,
            logs: tempfile::Builder::new().prefix("job-").tempdir_in(stage.logs)?.keep(),
            port: TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port(),
            processes: Vec::new(),
            audit: Audit::default(),
            hosts,
            task,
            min_ranks,
            news,
            teller,
        };
        for rank in 0..ranks {
            let host = rank % hosts.map_or(1, Hosts::count);
            job.spawn(host, 0, None, &[("RANK", rank), ("WORLD_SIZE", ranks)])?;
        }
        Ok(job)
    }

    /// Starts a process on `host` that asks to join at `master`, a host with a member. Returns its name.
    pub(super) fn join(
        &mut self,
        host: usize,
        master: usize,
        defect: Option<Sabotage>,
    ) -> Result<usize> {
        match defect {
            Some(Sabotage::Split) => self.spawn(host, master, None, &[("BURNRING_MIN_RANKS", 1)]),
            _ => self.spawn(host, master, defect, &[("BURNRING_JOIN", 1)]),
        }
    }

    /// The names of the processes that have not ended.
    pub(super) fn running(&self) -> Vec<usize> {
        (0..self.processes.len()).filter(|&name| self.processes[name].exit.is_none()).collect()
    }

    pub(super) fn signal(&self, name: usize, signal: Signal) -> Result<()> {
        // Once a process has been waited for, its id may be another's.
        if let Process { child, exit: None, .. } = &self.processes[name] {
            kill_process(Pid::from_child(child), signal)?;
        }
        Ok(())
    }

    /// Whether exactly `names` are the job, and as many as the plan has room for have taken `steps` steps as one
    /// group, the last after `since`.
    pub(super) fn is_training(&self, names: &[usize], steps: u64, since: SystemTime) -> bool {
        let (mut processes, ranks) =
            (names.iter().map(|&name| &self.processes[name]), self.mode.training(names.len()));
        let trains = |process: &&Process| {
            let is_current = |step: Step| step.ranks == ranks && step.at > since;
            process.last_step.is_some_and(is_current) && process.streak.0 >= steps
        };
        processes.clone().filter(trains).count() >= ranks
            && processes.all(|process| process.has_joined)
    }

    /// Takes in reports until `is_done`. It is a hang if that is not soon.
    pub(super) fn wait(
        &mut self,
        goal: &str,
        is_done: impl Fn(&Self) -> Result<bool>,
    ) -> Result<()> {
        let start = Instant::now();
        while !is_done(self)? {
            if start.elapsed() > PATIENCE {
                let running = self.running().into_iter().map(|name| self.describe(name));
                let running = running.collect::<Vec<_>>().join("; ");
                bail!("hang: waited {PATIENCE:?} for {goal}: {running}");
            }
            if let Ok((name, line)) = self.news.recv_timeout(Duration::from_millis(1)) {
                self.take_in(name, line)?;
            }
        }
        Ok(())
    }

    pub(super) fn pause(&mut self, time: Duration) -> Result<()> {
        let start = Instant::now();
        self.wait("a pause", |_| Ok(start.elapsed() >= time))
    }

    pub(super) fn wait_for_exits(&mut self) -> Result<()> {
        self.wait("all to exit", |job| Ok(job.running().is_empty()))
    }

    pub(super) fn describe(&self, name: usize) -> String {
        let Process { host, last_step, failure, exit, .. } = &self.processes[name];
        let state = match (failure, exit, last_step) {
            (Some(Failure { kind, message, .. }), ..) => format!("failed ({kind}: {message})"),
            (_, Some(status), _) => format!("ended ({status})"),
            (.., Some(Step { number, rank, ranks, .. })) => {
                format!("took step {number} as rank {rank} of {ranks}")
            }
            _ => "has taken no step".to_owned(),
        };
        format!("process {name} on host {host} {state}")
    }

    fn take_in(&mut self, name: usize, line: Option<String>) -> Result<()> {
        let process = &mut self.processes[name];
        let Some(line) = line else {
            process.exit = Some(process.child.wait()?);
            return Ok(());
        };
        match serde_json::from_str(&line).with_context(|| format!("process {name} said {line}"))? {
            Event::Joined => process.has_joined = true,
            Event::Step(step) => {
                let previous = process.last_step.replace(step);
                process.streak = match process.streak {
                    _ if previous.is_none_or(|previous| previous.ranks != step.ranks) => (1, None),
                    (count, second) => (count + 1, second.or(Some(step.at))),
                };
                previous.map_or(Ok(()), |previous| self.audit.follow(name, previous, step))?;
            }
            Event::Mismatch { round, called, returned } => {
                process.mismatches.push((round, called, returned));
            }
            Event::Failed(failure) => process.failure = Some(failure),
        }
        Ok(())
    }

    fn spawn(
        &mut self,
        host: usize,
        master: usize,
        sabotage: Option<Sabotage>,
        role: &[(&str, usize)],
    ) -> Result<usize> {
        let name = self.processes.len();
        let (mut command, master) = match self.hosts {
            Some(hosts) => (hosts.command(host, self.trainee), Hosts::address(master)),
            None => (Command::new(self.trainee), Ipv4Addr::LOCALHOST),
        };
        let (plan, checkpoints) =
            (self.mode.plan.clone(), self.mode.is_rebuilt().then(|| self.logs.join("checkpoints")));
        command.arg(serde_json::to_string(&Orders {
            name,
            task: self.task,
            plan,
            checkpoints,
            sabotage,
        })?);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("MASTER_ADDR", master.to_string()).env("MASTER_PORT", self.port.to_string());
        command.env("BURNRING_TOKEN", &self.logs).env("BURNRING_TRACE_DIR", &self.logs);
        command.env("BURNRING_HEARTBEAT_TIMEOUT", HEARTBEAT_TIMEOUT.as_secs_f64().to_string());
        command.envs(self.min_ranks.map(|count| ("BURNRING_MIN_RANKS", count.to_string())));
        command.envs(role.iter().map(|(variable, value)| (variable, value.to_string())));
        command.env("RAYON_NUM_THREADS", "1").stdin(Stdio::piped()).stdout(Stdio::piped());
        command.stderr(File::create(self.logs.join(format!("process-{name}.log")))?);
        // A stopped process can bring SIGHUP on its whole process group.
        let mut child = command.process_group(0).spawn().context("cannot start a process")?;

        let output = BufReader::new(child.stdout.take().expect("the output is piped"));
        let teller = self.teller.clone();
        std::thread::spawn(move || {
            let lines = output.lines().map_while(Result::ok).map(Some);
            lines.chain([None]).try_for_each(|line| teller.send((name, line)))
        });
        let (has_joined, last_step, streak, mismatches, failure, exit) = Default::default();
        self.processes.push(Process {
            child,
            host,
            has_joined,
            last_step,
            streak,
            mismatches,
            failure,
            exit,
        });
        Ok(name)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
