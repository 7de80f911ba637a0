//! Real processes that come and go. Each runs the current test again, under a name.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use burnring_group::Settings;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const NAME: &str = "BURNRING_TEST_NAME";
const FOLDER: &str = "BURNRING_TEST_FOLDER";
const DEADLINE: Duration = Duration::from_secs(240);

pub(crate) struct Job {
    folder: TempDir,
    port: u16,
    ranks: usize,
    min_ranks: Option<usize>,
    processes: Vec<Child>,
}

impl Job {
    /// Starts `ranks` processes that run `program` with their name, which is their first rank.
    pub(crate) fn start(
        ranks: usize,
        min_ranks: Option<usize>,
        program: impl FnOnce(usize, Settings),
    ) -> Self {
        if let Ok(name) = std::env::var(NAME) {
            program(name.parse().unwrap(), Settings::new());
            std::process::exit(0);
        }
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let folder = tempfile::tempdir().unwrap();
        let mut job = Self { folder, port, ranks, min_ranks, processes: Vec::new() };
        (0..ranks).for_each(|_| job.add());
        job
    }

    /// Starts a process with the next name. Beyond the first ranks, it joins the running job.
    pub(crate) fn add(&mut self) {
        let (name, thread) = (self.processes.len(), std::thread::current());
        let output = File::create(self.path(&format!("{name}.output"))).unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", thread.name().unwrap(), "--nocapture"]).env_clear();
        command.env(NAME, name.to_string()).env(FOLDER, self.folder.path());
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", self.port.to_string());
        command.env("BURNRING_TOKEN", self.folder.path()).env("BURNRING_TRACE_DIR", "off");
        command.envs(crate::fixture::NO_GPU);
        command.envs(self.min_ranks.map(|min| ("BURNRING_MIN_RANKS", min.to_string())));
        if name < self.ranks {
            command.env("RANK", name.to_string()).env("WORLD_SIZE", self.ranks.to_string());
        } else {
            command.env("BURNRING_JOIN", "1");
        }
        command.stdout(output.try_clone().unwrap()).stderr(output);
        self.processes.push(command.spawn().unwrap());
    }

    #[track_caller]
    pub(crate) fn wait(&mut self, name: usize) -> ExitStatus {
        let status = within_deadline(|| self.processes[name].try_wait().unwrap());
        status.unwrap_or_else(|| panic!("process {name} hangs"))
    }

    /// Waits for a process to [`publish`] something.
    #[track_caller]
    pub(crate) fn read(&self, key: &str) -> String {
        within_deadline(|| fs::read_to_string(self.path(key)).ok()).expect(key)
    }

    /// Lets a stopped process go on.
    pub(crate) fn resume(&self, name: usize) {
        kill_process(Pid::from_child(&self.processes[name]), Signal::CONT).unwrap();
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (name, mut process) in std::mem::take(&mut self.processes).into_iter().enumerate() {
            let _ = process.kill();
            let status = process.wait().unwrap();
            // The test harness shows this if the test has failed.
            println!("process {name}, {status}:{}", self.read(&format!("{name}.output")));
        }
    }
}

/// A path in the folder of this process's job.
pub(crate) fn shared(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os(FOLDER).unwrap()).join(name)
}

pub(crate) fn publish(key: &str, value: impl ToString) {
    let draft = shared(&format!("draft of {}", std::process::id()));
    fs::write(&draft, value.to_string()).unwrap();
    fs::rename(draft, shared(key)).unwrap();
}

pub(crate) fn within_deadline<T>(mut poll: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match poll() {
            None if start.elapsed() < DEADLINE => std::thread::sleep(Duration::from_millis(5)),
            outcome => return outcome,
        }
    }
}

pub(crate) fn raise(signal: i32) {
    signal_hook::low_level::raise(signal).unwrap();
}

pub(crate) fn die() {
    raise(signal_hook::consts::SIGKILL);
}
