//! How the ranks' output reaches the user.

use std::process::Command;

use crate::support::*;

/// Runs a shell line in which `"$0"` is the program.
fn shell(line: &str) -> Finished {
    finish(Command::new("sh").args(["-c", line, BURNRING])).success()
}

#[test]
fn long_lines_on_both_streams_stay_whole_in_one_pipe() {
    let rank = r#"line() { head -c 300000 /dev/zero | tr "\0" $RANK; echo; }
                  for i in 1 2 3 4 5; do line; line >&2; done"#;
    let job = shell(&format!(r#""$0" run -n 3 sh -c '{rank}' 2>&1 | cat"#));
    let line = |rank: usize| format!("[{rank}] {}", rank.to_string().repeat(300_000));
    let expected: Vec<String> = (0..30).map(|index| line(index / 10)).collect();
    assert!(job.sorted_lines() == expected, "a line was torn");
}

#[test]
fn bytes_carriage_returns_and_unfinished_lines_get_through() {
    let job = finish(&mut script("-n 1", r"printf '\377\n1%%\r2%%\r\nend'; printf oops >&2"));
    assert_eq!(job.stdout, b"[0] \xff\n[0] 1%\n[0] 2%\n[0] end\n");
    assert_eq!(job.stderr, "[0] oops\n");
}

#[test]
fn with_no_prefix_a_rank_has_the_launchers_own_streams() {
    let job = finish(&mut script("--no-prefix", r"test -f /dev/stdout && printf 'a\rb'")).success();
    assert_eq!(job.stdout, b"a\rb");
}

#[test]
fn a_closed_output_ends_the_ranks_as_it_would_with_no_launcher() {
    let job = shell(r#""$0" run -n 3 yes | head -n 1"#);
    assert!(job.stdout.ends_with(b"] y\n"));
    assert!(job.stderr.contains("died of SIGPIPE"), "{}", job.stderr);
}

#[test]
fn output_that_nobody_reads_does_not_keep_a_stopped_job_alive() {
    let (unread, output) = std::io::pipe().unwrap();
    let mut command = burnring("run -n 3 yes");
    let mut launcher = command.stdout(output.try_clone().unwrap()).stderr(output).spawn().unwrap();
    wait_until("output arrives", || rustix::io::ioctl_fionread(&unread).unwrap() > 0);
    let pid = rustix::process::Pid::from_child(&launcher);
    rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
    wait_until("the launcher exits", || launcher.try_wait().unwrap().is_some());
    assert_eq!(launcher.wait().unwrap().code(), Some(143));
}
