//! Ranks as real processes. Each is this test program, running the current test again.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::{env, fs, thread};

use burnring_control::{Departure, Job, Observer, Resolved, Settings};
use burnring_core::{Bootstrap, CommResult, Rank};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::{DEADLINE, eventually};
use crate::links::link_to_all;

const MARK: &str = "BURNRING_TEST_WORKER";

/// In a worker: joins the job, reports, stays until its input ends, and exits. Else does nothing.
pub(crate) fn work_if_worker() {
    if env::var_os(MARK).is_some() {
        let outcome = work().inspect_err(|error| report(format!("error {error}")));
        std::process::exit(outcome.is_err().into());
    }
}

fn work() -> CommResult<()> {
    let settings = Resolved::new(&Settings::new())?;
    let job = match env::var("ADDRESSES") {
        Ok(list) => {
            let addresses: Vec<_> = list.split(' ').map(str::to_owned).collect();
            Job::from_addresses(&addresses, &settings, Arc::new(Reporter))?
        }
        Err(_) => Job::join(&settings, Arc::new(Reporter))?,
    };
    let _links = link_to_all(&job);
    let ranks: Vec<_> = (0..job.world_size()).collect();
    report(format!(
        "joined rank={};local_rank={:?};launcher={};job={:?};hosts={:?};address={}",
        job.rank(),
        settings.local_rank,
        settings.launcher.unwrap_or("none"),
        &job.secret("test")[..8],
        Vec::from_iter(ranks.iter().map(|rank| job.host_of(*rank))),
        job.local_address(),
    ));
    if settings.launcher != Some("RANK and WORLD_SIZE") {
        // A real launcher may keep the input open for ever.
        return Ok(());
    }
    for _ in io::stdin().lines() {
        let answers = job.ask(&ranks, b"", DEADLINE);
        let answered = Vec::from_iter(ranks.iter().filter(|rank| answers[**rank].is_some()));
        report(format!("answered {answered:?}"));
    }
    Ok(())
}

/// In one write, so that the lines of ranks that share a pipe do not mix.
fn report(line: String) {
    io::Write::write_all(&mut io::stdout(), format!("@@ {line}\n").as_bytes()).unwrap();
}

struct Reporter;

impl Observer for Reporter {
    fn departed(&self, rank: Rank, how: Departure) {
        report(format!("departed rank {rank} {how}"));
    }

    fn notified(&self, _: Rank, _: &[u8]) {}

    fn answer(&self, _: Rank, _: &[u8]) -> Vec<u8> {
        Vec::new()
    }
}

/// The program and the arguments that make a worker.
pub(crate) fn worker_words() -> [OsString; 4] {
    let test = thread::current().name().expect("called on the test's thread").into();
    [env::current_exe().unwrap().into(), "--exact".into(), test, "--nocapture".into()]
}

/// A worker, or a launcher of workers. It is stopped when this is dropped.
pub(crate) struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
    unread: Vec<String>,
}

impl Process {
    /// Starts a worker through `wrapper`, with `variables` such as `"RANK=0 WORLD_SIZE=2"` and
    /// nothing of a launcher that may have started the tests.
    pub(crate) fn start(wrapper: &mut Command, variables: &str) -> Self {
        let explicit: Vec<_> =
            wrapper.get_envs().filter_map(|(k, v)| Some((k.to_owned(), v?.to_owned()))).collect();
        let kept = ["PATH", "HOME", "LD_LIBRARY_PATH"];
        let kept = kept.into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
        wrapper.env_clear().envs(kept).envs(explicit).env(MARK, "1");
        wrapper.env("BURNRING_CONNECT_TIMEOUT", DEADLINE.as_secs().to_string());
        wrapper.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap()));
        wrapper.args(worker_words()).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = wrapper.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                line.split_once("@@ ").map(|(_, report)| sender.send(report.to_owned()));
            }
        });
        Self { child, lines, unread: Vec::new() }
    }

    pub(crate) fn plain(variables: &str) -> Self {
        Self::start(&mut Command::new("env"), variables)
    }

    /// The rest of the next report that starts with `kind`.
    #[track_caller]
    pub(crate) fn next(&mut self, kind: &str) -> String {
        loop {
            if let Some(index) = self.unread.iter().position(|line| line.starts_with(kind)) {
                return self.unread.remove(index)[kind.len() + 1..].to_owned();
            }
            match self.lines.recv_timeout(2 * DEADLINE) {
                Ok(line) => self.unread.push(line),
                Err(error) => panic!("no {kind:?} ({error}), only {:?}", self.unread),
            }
        }
    }

    /// The fields of the next report of a rank that has joined.
    #[track_caller]
    pub(crate) fn joined(&mut self) -> HashMap<String, String> {
        let report = self.next("joined");
        let fields = report.split(';').map(|field| field.split_once('=').unwrap());
        fields.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }

    /// Has the worker ask all ranks a question, and says who answered.
    pub(crate) fn roll_call(&mut self) -> String {
        io::Write::write_all(self.child.stdin.as_mut().unwrap(), b"\n").unwrap();
        self.next("answered")
    }

    pub(crate) fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Ends the input, and says whether the process then exits with success.
    pub(crate) fn succeeds(&mut self) -> bool {
        self.child.stdin.take();
        self.succeeds_unasked()
    }

    /// Leaves the input open, since MPICH fails if it ends just as the ranks do.
    pub(crate) fn succeeds_unasked(&mut self) -> bool {
        eventually(|| self.child.try_wait().unwrap()).success()
    }

    /// The addresses on which the process listens, as the kernel has them.
    pub(crate) fn listeners(&self) -> Vec<SocketAddr> {
        let process = format!("/proc/{}", self.child.id());
        let descriptors = fs::read_dir(format!("{process}/fd")).unwrap().flatten();
        let open: Vec<_> = descriptors.filter_map(|it| fs::read_link(it.path()).ok()).collect();
        let tables =
            ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("{process}/net/{name}")));
        let listener = |row: &str| {
            let row: Vec<_> = row.split_whitespace().collect();
            let is_ours = open.contains(&format!("socket:[{}]", row[9]).into());
            let (ip, port) = row[1].split_once(':').filter(|_| row[3] == "0A" && is_ours)?;
            let words = (0..ip.len()).step_by(8).map(|at| u32::from_str_radix(&ip[at..at + 8], 16));
            let bytes: Vec<_> = words.flat_map(|word| word.unwrap().to_ne_bytes()).collect();
            let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
            let ip = v4.unwrap_or_else(|_| <[u8; 16]>::try_from(bytes).unwrap().into());
            Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap()))
        };
        tables.iter().flatten().flat_map(|table| table.lines()).filter_map(listener).collect()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // SIGTERM, so that a launcher takes its ranks with it.
        if matches!(self.child.try_wait(), Ok(None)) {
            self.signal(Signal::TERM);
            self.signal(Signal::CONT);
            let _ = self.child.wait();
        }
    }
}
