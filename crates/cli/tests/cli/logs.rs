//! The files of `--log-dir`.

use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use crate::support::*;

/// A log folder that does not exist yet, and outlasts the jobs that use it.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self) -> String {
        format!("{}/new/logs", self.0.path().display())
    }

    /// The script finds the folder in `$LOGS`.
    fn script(&self, flags: &str, body: &str) -> Command {
        let mut command = script(&format!("{flags} --log-dir {}", self.path()), body);
        command.env("LOGS", self.path());
        command
    }

    fn bytes(&self, name: &str) -> Vec<u8> {
        std::fs::read(format!("{}/{name}", self.path())).unwrap()
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.bytes(name)).unwrap()
    }

    fn hint(&self, rank: usize, name: &str) -> String {
        format!("; rank {rank}'s log is {}/{name}\n", self.path())
    }
}

#[test]
fn a_log_has_the_ranks_own_bytes_and_the_terminal_is_as_without_it() {
    let body = r"printf 'out %s\377\r\n\nend' $RANK; printf 'err %s\n' $RANK >&2";
    let sorted = |bytes: &[u8]| {
        let mut lines = Vec::from_iter(bytes.split(|&byte| byte == b'\n').map(<[u8]>::to_vec));
        lines.sort_unstable();
        lines
    };
    for flags in ["-n 3", "-n 3 --no-prefix"] {
        let folder = Folder::new();
        let with = finish(&mut folder.script(flags, body)).success();
        let without = finish(&mut script(flags, body)).success();
        assert_eq!(sorted(with.stderr.as_bytes()), sorted(without.stderr.as_bytes()));
        assert_eq!(with.stdout.len(), without.stdout.len());
        for rank in 0..3 {
            let out = [format!("out {rank}").as_bytes(), b"\xff\r\n\nend"].concat();
            let err = format!("err {rank}\n").into_bytes();
            let log = folder.bytes(&format!("rank-{rank}.log"));
            assert!(log == [&*out, &err].concat() || log == [&*err, &out].concat(), "{log:?}");
        }
    }
}

#[test]
fn with_no_prefix_an_unfinished_line_is_shown_and_logged_at_once() {
    let folder = Folder::new();
    let body = r"printf '\n%s\r50%%' $RANK; exec sleep 600";
    let job = Running::start(&mut folder.script("-n 3 --no-prefix", body));
    let expected = ["", "0\r50%", "1\r50%", "2\r50%"];
    wait_until("all progress is shown", || {
        let mut lines = job.lines("stdout", 3);
        lines.sort_unstable();
        lines == expected
    });
    for rank in 0..3 {
        assert_eq!(folder.text(&format!("rank-{rank}.log")), format!("\n{rank}\r50%"));
    }
    job.signal(Signal::TERM);
    assert_eq!(job.finish().stderr, "burnring: stopped by SIGTERM\n");
}

#[test]
fn a_killed_ranks_log_is_complete_and_is_named_in_each_run() {
    let folder = Folder::new();
    let body = "seq 50000; printf $RUN$RANK; [ $RANK != 1 ] || kill -KILL $$";
    let runs = [("a", "rank-1.log"), ("b", "rank-1.1.log"), ("c", "rank-1.2.log")];
    for (run, name) in runs {
        let job = finish(folder.script("-n 3 --no-summary", body).env("RUN", run));
        assert_eq!(job.code, Some(137));
        assert!(job.stderr.ends_with(&folder.hint(1, name)), "{}", job.stderr);
    }
    let numbers: String = (1..=50_000).map(|number| format!("{number}\n")).collect();
    for (run, name) in runs {
        assert!(folder.text(name) == format!("{numbers}{run}1"), "{name} differs");
    }
}

#[test]
fn the_log_that_is_named_is_the_frozen_ranks() {
    let folder = Folder::new();
    let body = r#"[ $RANK = 2 ] && { echo $$ >frozen; kill -STOP $$; }
        for _ in $(seq 6000); do grep -qs stopped "/proc/$(cat frozen)/status" && break; sleep 0.02; done
        exit 1"#;
    let stderr = finish(&mut folder.script("-n 3", body)).stderr;
    assert!(stderr.ends_with(&folder.hint(2, "rank-2.log")), "{stderr}");
}

#[test]
fn a_replacement_goes_on_in_the_same_log() {
    let folder = Folder::new();
    let body = r#"await() {
            for _ in $(seq 6000); do grep -q $1 "$LOGS/rank-1.log" && return; sleep 0.02; done
        }
        [ $RANK != 1 ] && { await second; exit; }
        [ -z "$BURNRING_JOIN" ] && { echo first; await first; exit 3; }
        echo second"#;
    let job = finish(&mut folder.script("-n 3 --max-restarts 1", body)).success();
    assert_eq!(folder.text("rank-1.log"), "first\nsecond\n");
    let news = "burnring: rank 1 exited with code 3; starting a replacement (1 of 1)";
    assert_eq!(job.stderr, news.to_owned() + &folder.hint(1, "rank-1.log"));
}

#[test]
fn hosts_share_a_folder_even_with_one_that_joins_under_the_same_number() {
    let (folder, port) = (Folder::new(), free_port());
    let jobs = [(0, ""), (1, ""), (1, "1")].map(|(node, join)| {
        let place = format!("--node-rank {node} --master-addr 127.0.0.1 --master-port {port}");
        let flags = format!("-n 2 --nnodes 2 {place} --log_dir={}", folder.path());
        let mut command = script(&flags, "echo $RANK:$BURNRING_JOIN");
        Running::start(command.envs([("BURNRING_TOKEN", "secret"), ("BURNRING_JOIN", join)]))
    });
    let [first, ..] = jobs.map(|job| job.finish().success());
    assert!(first.stderr.contains(&format!(" --log-dir {} ", folder.path())), "{}", first.stderr);
    let mut logs =
        ["0", "1", "2", "2.1", "3", "3.1"].map(|it| folder.text(&format!("rank-{it}.log")));
    logs.sort_unstable();
    assert_eq!(logs, ["0:\n", "1:\n", "2:\n", "2:1\n", "3:\n", "3:1\n"]);
}

#[test]
fn a_folder_that_cannot_be_used_is_refused_before_any_rank_starts() {
    // `stdout` is a file, and not even root can create one in `/proc`.
    for folder in ["stdout", "stdout/logs", "/proc"] {
        let mut command = script(&format!("-n 3 --log-dir {folder}"), "echo >&2");
        assert_refused(&mut command, &format!("cannot create logs in the --log-dir {folder:?}"));
    }
}

#[test]
fn logs_that_cannot_grow_cost_one_warning_and_nothing_else() {
    // The limit stands in for a full disk. It does not hold for the pipe to `cat`.
    let line = r#"(ulimit -f 8; "$0" run -n 3 --log-dir logs seq 50000; echo "code $?") | cat"#;
    let job = finish(with_words(Command::new("sh"), "-c").args([line, BURNRING])).success();
    let lines = job.sorted_lines();
    assert_eq!((lines.len(), lines.last()), (150_001, Some(&"code 0")));
    assert!(job.stderr.starts_with("burnring: cannot write the log \"logs/"), "{}", job.stderr);
    assert_eq!(job.stderr.lines().count(), 1, "{}", job.stderr);
}
