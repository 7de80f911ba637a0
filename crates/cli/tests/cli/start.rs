//! What `burnring run` gives its ranks, and what it refuses.

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[test]
fn each_rank_learns_its_place() {
    let echo =
        "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR $BURNRING_LAUNCHER";
    let job = finish(script("-n 3", echo).env("RANK", "9").env("MASTER_ADDR", "stale")).success();
    let expected = [0, 1, 2].map(|rank| format!("[{rank}] {rank} 3 {rank} 3 127.0.0.1 burnring"));
    assert_eq!(job.sorted_lines(), expected);
    assert_eq!(job.stderr, "");
}

#[test]
fn ranks_share_a_port_in_the_range_and_a_token_that_no_other_job_has() {
    let token = || {
        let flags = "-n 3 --no-prefix --port-range 19000-19099";
        let mut command = script(flags, "echo $MASTER_PORT $BURNRING_PORT_RANGE $BURNRING_TOKEN");
        let job = finish(command.env("BURNRING_TOKEN", "stale")).success();
        let lines = job.sorted_lines();
        assert_eq!(lines, [lines[0]; 3]);
        let words: Vec<&str> = lines[0].split(' ').collect();
        assert!((19_000..19_100).contains(&words[0].parse::<u16>().unwrap()));
        assert_eq!(words[1], "19000-19099");
        words[2].to_owned()
    };
    assert_ne!(token(), token());
}

#[test]
fn arguments_arrive_as_they_were_typed() {
    let words = ["a b", "$HOME", "", "--nnodes", "-n", "'\"*"];
    let job = finish(burnring("run --no-prefix printf %s|").args(words)).success();
    assert_eq!(job.sorted_lines(), [words.join("|") + "|"]);
}

#[test]
fn cores_are_divided_unless_there_are_too_few_or_the_user_says_not_to() {
    let masks = |flags: &str| -> BTreeSet<String> {
        let mut command = script(flags, "grep Cpus_allowed_list /proc/self/status");
        let job = finish(&mut command).success();
        job.sorted_lines().iter().map(|line| line.rsplit('\t').next().unwrap().into()).collect()
    };
    let cores = rustix::thread::sched_getaffinity(None).unwrap().count() as usize;
    let bound = masks(&format!("-n {cores}"));
    assert_eq!(bound.len(), cores);
    assert!(bound.iter().all(|mask| mask.parse::<usize>().is_ok()), "{bound:?}");
    assert_eq!(masks(&format!("-n {cores} --no-bind")), masks("-n 1"));
    assert_eq!(masks(&format!("-n {}", cores + 1)), masks("-n 1"));
}

#[test]
fn thread_counts_are_set_unless_the_user_set_them() {
    let mut command = script("-n 2", "echo $RAYON_NUM_THREADS $OMP_NUM_THREADS");
    let job = finish(command.env("OMP_NUM_THREADS", "77")).success();
    let share = (std::thread::available_parallelism().unwrap().get() / 2).max(1);
    assert_eq!(job.sorted_lines(), [format!("[0] {share} 77"), format!("[1] {share} 77")]);
}

#[test]
fn only_rank_0_reads_standard_input() {
    let pipeline = format!("seq 2 | '{BURNRING}' run -n 3 cat");
    let job = finish(std::process::Command::new("sh").args(["-c", &pipeline])).success();
    assert_eq!(job.sorted_lines(), ["[0] 1", "[0] 2"]);
}

#[test]
fn torchrun_command_lines_work() {
    let echo = "echo $RANK/$WORLD_SIZE $MASTER_ADDR";
    let alone =
        "--standalone --rdzv_endpoint=localhost:0 --nproc_per_node=2 --max-restarts 0 --no-python";
    let job = finish(&mut script(alone, echo)).success();
    assert_eq!(job.sorted_lines(), ["[0] 0/2 127.0.0.1", "[1] 1/2 127.0.0.1"]);
    for place in [
        "--node_rank=1 --master_addr=127.0.0.2 --master_port=1234",
        "--node-rank 1 --rdzv-id 7 --rdzv-backend c10d --rdzv-endpoint 127.0.0.2:1234",
    ] {
        let flags = format!("--nnodes 3:3 --nproc-per-node 2 {place}");
        let mut command = script(&flags, &format!("{echo}:$MASTER_PORT $LOCAL_RANK"));
        let job = finish(command.env("BURNRING_TOKEN", "secret")).success();
        assert_eq!(job.sorted_lines(), ["[2] 2/6 127.0.0.2:1234 0", "[3] 3/6 127.0.0.2:1234 1"]);
    }
}

#[test]
fn the_command_that_node_0_prints_joins_the_same_job() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("it's a token");
    let mut command = burnring("run -n 2 --nnodes 2 --master-addr 127.0.0.1 --master-port 0");
    command.arg("--token-file").arg(&file).args(["--", "sh", "-c"]);
    let first = finish(command.arg("echo \"$RANK;\" $MASTER_PORT $BURNRING_TOKEN")).success();

    let token = std::fs::read_to_string(&file).unwrap();
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert!(!first.stderr.contains(token.trim()));
    let shared = first.sorted_lines()[0].strip_prefix("[0] 0; ").unwrap();
    assert!(shared.ends_with(token.trim()));

    // As an editor on Windows would save it.
    std::fs::write(&file, format!("\u{feff}{}\r\n", token.trim())).unwrap();
    let join = first.stderr.lines().last().unwrap().replacen("burnring", "\"$0\"", 1);
    let second = finish(std::process::Command::new("sh").args(["-c", &join, BURNRING])).success();
    assert_eq!(second.sorted_lines(), [format!("[2] 2; {shared}"), format!("[3] 3; {shared}")]);
}

#[test]
fn bad_input_is_refused_in_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let second = "--nnodes 2 --node-rank 1 --master-addr 127.0.0.1";
    for (flags, expected) in [
        ("-n 2", "PROGRAM"),
        ("-n 3 no-such-program", "cannot start \"no-such-program\""),
        ("-n 3 stdout", "write ./stdout"),
        ("-n 0 true", "from 1 to 1024"),
        ("-n 1000000 true", "from 1 to 1024"),
        ("-n gpu true", "give a number"),
        ("--grace nan true", "give seconds"),
        ("--nproc-per-nod 2 true", "--nproc-per-node"),
        ("--nnodes 1:4 true", "give one number"),
        ("--nnodes 2 --node-rank 2 true", "node 2 is outside"),
        ("--nnodes 2 --node-rank 1 true", "needs --master-addr"),
        ("--nnodes 2 --standalone true", "--standalone means one host"),
        ("--nnodes 2 --rdzv-backend c10d true", "its own --node-rank"),
        ("-n 2 --min-ranks 3 true", "--min-ranks is 3"),
        ("--min-ranks 0 true", "from 1"),
        ("--logs_specs=x true", "torchrun's --logs_specs is not supported"),
        ("--tee 3 true", "use --log-dir"),
        ("-m module", "torchrun's -m is not supported"),
        ("--nnodes 64 -n 64 true", "must be from 1 to 1024"),
        ("--ifname absent0 true", "no network interface matches"),
        ("--rdzv-endpoint localhost:http true", "master's address"),
        ("--port-range 9-3 true", "9-3"),
        (&format!("--master-port {port} true"), &format!("cannot use port {port}")),
        (&format!("--port-range {port}-{port} true"), "is free"),
        (&format!("{second} true"), "needs a secret"),
        (&format!("{second} --token-file absent true"), "copy it from node 0"),
        (&format!("{second} --token-file /dev/null true"), "it is empty"),
        (&format!("{second} --token-file /dev/zero true"), "longer than"),
    ] {
        assert_refused(&mut burnring(&format!("run {flags}")), expected);
    }
}

#[test]
fn the_launcher_raises_a_low_limit_on_open_files() {
    let mut command = with_words(std::process::Command::new("sh"), "-c");
    command.args([r#"ulimit -Sn 40; exec "$0" run -n 40 -- sleep 1"#, BURNRING]);
    finish(&mut command).success();
}

#[test]
fn a_signal_stops_the_starting_of_ranks() {
    let first = r#"[ $RANK = 0 ] && kill -TERM $PPID; echo started; exec sleep 600"#;
    let job = finish(&mut script("-n 1000", first));
    assert_eq!(job.code, Some(128 + 15), "{}", job.stderr);
    assert!(job.sorted_lines().len() < 1000);
}

#[test]
fn hosts_with_different_job_ids_do_not_meet() {
    let port = free_port();
    let node = |rank: usize, id: &str| {
        let flags = format!("--nnodes 2 --node-rank {rank} --rdzv-id {id} --master-addr 127.0.0.1");
        let mut command = burnring(&format!("run {flags} --master-port {port} --"));
        command.args([BURNRING, "doctor"]);
        Running::start(
            command.envs([("BURNRING_TOKEN", "shared"), ("BURNRING_CONNECT_TIMEOUT", "3")]),
        )
    };
    let [first, second] = [node(0, "a"), node(1, "b")].map(Running::finish);
    assert!(first.code == Some(1) && first.stderr.contains("rank 1"), "{}", first.stderr);
    assert_eq!(second.code, Some(1));
}
