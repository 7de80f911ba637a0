//! Starts the program, and waits for things with a deadline.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};
use tempfile::TempDir;

pub(crate) const BURNRING: &str = env!("CARGO_BIN_EXE_burnring");
const DEADLINE: Duration = Duration::from_secs(120);

/// `burnring` with `words` split at spaces.
pub(crate) fn burnring(words: &str) -> Command {
    with_words(Command::new(BURNRING), words)
}

/// Adds `words`, and keeps the settings of whoever runs the tests from the command.
pub(crate) fn with_words(mut command: Command, words: &str) -> Command {
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("BURNRING_TRACE_DIR", "off");
    command.args(words.split(' '));
    command
}

/// `burnring run` on a shell script.
pub(crate) fn script(flags: &str, script: &str) -> Command {
    let mut command = burnring(&format!("run {flags} -- sh -c"));
    command.arg(script);
    command
}

/// Flags that make `bench` check each size twice and time little.
pub(crate) const QUICK: &str = "--samples 1 --iterations 1";

/// A port that nothing listens on, from the launcher.
pub(crate) fn free_port() -> String {
    finish(&mut script("--no-prefix", "echo $MASTER_PORT")).success().sorted_lines().concat()
}

pub(crate) fn finish(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

/// Checks that `command` fails with one line that holds `expected`.
#[track_caller]
pub(crate) fn assert_refused(command: &mut Command, expected: &str) {
    let Finished { code, stderr, .. } = finish(command);
    assert!(matches!(code, Some(1 | 2)), "{command:?} ended with {code:?}: {stderr}");
    assert!(stderr.contains(expected), "{command:?} did not say {expected:?}: {stderr}");
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
}

#[track_caller]
pub(crate) fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A command that runs in a new folder, with its output going to files there.
pub(crate) struct Running {
    child: Child,
    folder: TempDir,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let folder = TempDir::new().unwrap();
        let file = |name| File::create(folder.path().join(name)).unwrap();
        command.stdin(Stdio::null()).stdout(file("stdout")).stderr(file("stderr"));
        Self { child: command.current_dir(&folder).spawn().unwrap(), folder }
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub(crate) fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// Waits until the file `name` in the folder has `count` lines, and returns them.
    #[track_caller]
    pub(crate) fn lines(&self, name: &str, count: usize) -> Vec<String> {
        let path = self.folder.path().join(name);
        wait_until(&format!("{name} has {count} lines"), || {
            text(&path).matches('\n').count() >= count
        });
        text(&path).lines().map(str::to_owned).collect()
    }

    #[track_caller]
    pub(crate) fn finish(mut self) -> Finished {
        wait_until("the command exits", || self.child.try_wait().unwrap().is_some());
        Finished {
            code: self.child.wait().unwrap().code(),
            stdout: std::fs::read(self.folder.path().join("stdout")).unwrap(),
            stderr: text(&self.folder.path().join("stderr")),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn text(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

pub(crate) struct Finished {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: Vec<u8>,
    pub(crate) stderr: String,
}

impl Finished {
    #[track_caller]
    pub(crate) fn success(self) -> Self {
        assert_eq!(self.code, Some(0), "{}", self.stderr);
        self
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.stdout).unwrap()
    }

    pub(crate) fn sorted_lines(&self) -> Vec<&str> {
        let mut lines: Vec<&str> = str::from_utf8(&self.stdout).unwrap().lines().collect();
        lines.sort_unstable();
        lines
    }
}
