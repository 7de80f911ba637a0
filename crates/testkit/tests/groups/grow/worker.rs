//! A process that works in an elastic job until it is killed, and the test's view of it.

use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use burnring_core::{CommResult, ReduceOp};
use burnring_group::ProcessGroup;
use rustix::process::{Pid, Signal, getpid, kill_process};

const IS_WORKER: &str = "BURNRING_TEST_WORKER";
pub(super) const DEADLINE: Duration = Duration::from_secs(120);

/// Describes a job on loopback. In a worker it does the work instead, and never returns.
pub(super) fn job(settings: &str) -> Job {
    if std::env::var_os(IS_WORKER).is_some() {
        // A worker's input closes if the test is killed.
        std::thread::spawn(|| {
            std::io::stdin().lines().for_each(drop);
            std::process::exit(1)
        });
        std::env::var("FAULT").into_iter().for_each(fail_while_growing);
        println!("\n> error {}", work().unwrap_err());
        std::process::exit(1);
    }
    // Below the ports that the system hands out, so that none is taken between two uses.
    let random = |_| 10_000 + (getrandom::u32().unwrap() % 10_000) as u16;
    let port = (0..100).map(random).find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok());
    Job { port: port.unwrap(), settings: settings.to_owned() }
}

/// Reports each group that has done a step, with its members' process ids.
fn work() -> CommResult<()> {
    let mut group = ProcessGroup::from_env()?;
    println!("\n> started {} {} {:?}", group.is_newcomer(), group.local_rank(), group.min_ranks());
    let mut reported = Vec::new();
    loop {
        let step = || {
            let pids = group.all_gather_object(&std::process::id())?;
            assert_eq!(pids[group.rank()], std::process::id());
            let waiting = group.all_reduce(vec![group.newcomers() as u64], ReduceOp::Sum)?[0];
            CommResult::Ok((pids, waiting))
        };
        group = match step() {
            Ok((pids, waiting)) => {
                if pids != reported {
                    println!("> group {pids:?}");
                    reported = pids;
                }
                if waiting == 0 || std::env::var_os("NEVER_GROW").is_some() {
                    println!("> waiting {waiting}");
                    std::thread::sleep(Duration::from_millis(20));
                    continue;
                }
                group.grow().or_else(|_| group.shrink())?
            }
            Err(_) => group.shrink()?,
        };
    }
}

/// `KILL:500` or `STOP:500`: sends itself that signal, so many microseconds into connecting.
fn fail_while_growing(fault: String) {
    let is_connecting = || {
        let name = |task: std::fs::DirEntry| std::fs::read(task.path().join("comm")).ok();
        let mut names = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(name);
        names.any(|name| name == b"burnring-grow\n")
    };
    std::thread::spawn(move || {
        let (signal, delay) = fault.split_once(':').unwrap();
        let start = Instant::now();
        while !is_connecting() && start.elapsed() < Duration::from_secs(10) {
            std::thread::sleep(Duration::from_micros(200));
        }
        std::thread::sleep(Duration::from_micros(delay.parse().unwrap()));
        println!("\n> failing");
        kill_process(getpid(), if signal == "KILL" { Signal::KILL } else { Signal::STOP }).unwrap();
    });
}

pub(super) struct Job {
    pub(super) port: u16,
    settings: String,
}

impl Job {
    /// Starts `count` ranks, and waits until they work together.
    pub(super) fn start(&self, count: usize, settings: impl Fn(usize) -> String) -> Vec<Worker> {
        let start =
            |rank| self.process(&format!("RANK={rank} WORLD_SIZE={count} {}", settings(rank)));
        let workers: Vec<_> = (0..count).map(start).collect();
        assert_group(&workers);
        workers
    }

    pub(super) fn newcomer(&self, settings: &str) -> Worker {
        self.process(&format!("BURNRING_JOIN=1 BURNRING_MIN_RANKS= {settings}"))
    }

    fn process(&self, settings: &str) -> Worker {
        self.process_through(Command::new("env"), settings)
    }

    /// `command` ends in `env`.
    pub(super) fn process_through(&self, mut command: Command, settings: &str) -> Worker {
        let all = format!(
            "-i {IS_WORKER}=1 MASTER_PORT={} BURNRING_TOKEN=secret BURNRING_TRACE_DIR=off \
             BURNRING_MIN_RANKS=1 {} {settings}",
            self.port, self.settings
        );
        command.args(all.split_whitespace()).arg(std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take().unwrap()), channel());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        Worker { child, lines }
    }
}

/// Waits until each of `workers` reports a group of just them, in that order.
#[track_caller]
pub(super) fn assert_group(workers: &[Worker]) {
    let pids: Vec<_> = workers.iter().map(Worker::pid).collect();
    for worker in workers {
        worker.next(&format!("group {pids:?}"));
    }
}

pub(super) struct Worker {
    child: Child,
    lines: Receiver<String>,
}

impl Worker {
    pub(super) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(super) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// The rest of the next report that begins with `start`.
    #[track_caller]
    pub(super) fn next(&self, start: &str) -> String {
        let (deadline, mut passed) = (Instant::now() + DEADLINE, Vec::new());
        while let Some(left) = deadline.checked_duration_since(Instant::now())
            && let Ok(line) = self.lines.recv_timeout(left)
        {
            match line.strip_prefix("> ").and_then(|line| line.strip_prefix(start)) {
                Some(rest) => return rest.trim().to_owned(),
                None if passed.last() != Some(&line) => passed.push(line),
                None => {}
            }
        }
        panic!("process {} did not report {start:?}, but {passed:#?}", self.pid());
    }

    /// Its threads, open files and shared mappings.
    pub(super) fn holdings(&self) -> [usize; 3] {
        let count =
            |what| std::fs::read_dir(format!("/proc/{}/{what}", self.pid())).unwrap().count();
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap();
        [count("task"), count("fd"), maps.matches("/memfd:").count()]
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
