//! `burnring trace` on stored dumps, sound and otherwise.
//!
//! Those in `dumps-v1` are of a job of four in which rank 1 was slow, a broadcast differed and rank 3
//! was killed. They never change: every release must read them.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Finished, assert_refused, burnring, finish};

fn stored() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/dumps-v1")
}

fn dump(rank: usize) -> Value {
    serde_json::from_slice(&std::fs::read(stored().join(format!("rank-{rank}.json"))).unwrap())
        .unwrap()
}

fn edited(edit: impl Fn(usize, &mut Value)) -> TempDir {
    let folder = TempDir::new().unwrap();
    for rank in 0..3 {
        let mut dump = dump(rank);
        edit(rank, &mut dump);
        std::fs::write(folder.path().join(format!("rank-{rank}.json")), dump.to_string()).unwrap();
    }
    folder
}

fn trace(words: &str, path: &Path) -> Finished {
    finish(burnring(words).arg(path)).success()
}

/// The timeline's slices.
fn slices(dumps: &Path) -> Vec<Value> {
    let file = tempfile::NamedTempFile::new().unwrap();
    finish(burnring("trace --perfetto").arg(file.path()).arg(dumps)).success();
    let timeline: Value = serde_json::from_reader(file.reopen().unwrap()).unwrap();
    timeline["traceEvents"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["ph"] == "X")
        .cloned()
        .collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

#[test]
fn dumps_of_version_1_are_read() {
    assert_eq!(
        str::from_utf8(&trace("trace", &stored()).stdout).unwrap(),
        "\
job 9a7e3cae7099036d of 4: dumps of ranks 0-2
rank 3 left no dump
the job's group failed: rank 3 died
ranks 0-2 waited 307.3ms for rank 3 in all_reduce #6 (f32 [1024], sum) at src/main.rs:22, with 1 more queued
rank 3 died
call #5 differed: ranks 0-1 called broadcast (i64 [2], root 0) at src/main.rs:14; rank 2 called broadcast (i64 [3], root 0) at src/main.rs:14
rank 1 is a straggler: last to 4 of 4 collectives, and late by 200.3ms in all (98% of the time), mostly to all_reduce at src/main.rs:12
"
    );
}

#[test]
fn clocks_of_hosts_that_are_an_hour_apart_change_nothing() {
    let skewed = edited(|rank, dump| {
        dump["host"] = json!(rank);
        let hours = [0, -1, 1][rank] * 3_600_000_000;
        dump["taken_unix_us"] = json!(dump["taken_unix_us"].as_i64().unwrap() + hours);
    });
    let [found, right] = [skewed.path(), &stored()].map(|it| trace("trace --json", it).json());
    let [late, truth] = [&found, &right].map(|report| &report["lateness"][0]);
    assert_eq!((&late["rank"], &late["is_straggler"]), (&json!(1), &json!(true)));
    assert!((number(&late["seconds"]) - number(&truth["seconds"])).abs() < 0.01, "{late}");
    assert_eq!(found["waits"], right["waits"]);
    for (found, right) in slices(skewed.path()).iter().zip(slices(&stored())) {
        assert!((number(&found["ts"]) - number(&right["ts"])).abs() < 5_000.0, "{found} {right}");
    }
}

#[test]
fn the_timeline_has_every_call_and_no_two_overlap_in_a_lane() {
    let slices = slices(&stored());
    assert_eq!(
        slices.len(),
        (0..3).map(|it| dump(it)["calls"].as_array().unwrap().len()).sum::<usize>()
    );
    assert!(slices.iter().any(|slice| slice["name"] == "all_reduce (queued)"));
    for (index, a) in slices.iter().enumerate() {
        for b in slices[index + 1..].iter().filter(|b| a["tid"] == b["tid"]) {
            assert!(number(&a["ts"]) + number(&a["dur"]) <= number(&b["ts"]), "{a} {b}");
        }
    }
}

#[test]
fn text_in_a_dump_stays_text() {
    let nasty = "a\"b\\\n\x1b[2J\u{9b}\u{202e}</script>é";
    let folder = edited(|_, dump| {
        dump["groups"][1]["cause"] = json!(nasty);
        dump["calls"]
            .as_array_mut()
            .unwrap()
            .iter_mut()
            .for_each(|it| it["location"] = json!(nasty));
    });
    let [text, plain] = [folder.path(), &stored()].map(|it| trace("trace", it).stdout);
    let (text, plain) = (String::from_utf8(text).unwrap(), String::from_utf8(plain).unwrap());
    assert!(text.contains(r#"a"b\\n\u{1b}[2J\u{9b}\u{202e}</script>é"#), "{text}");
    assert_eq!(text.lines().count(), plain.lines().count());
    assert!(slices(folder.path()).iter().all(|slice| slice["args"]["location"] == nasty));
}

#[test]
fn a_file_that_is_no_use_gets_one_line_and_the_others_are_still_read() {
    let with = |key: &str, value: Value| {
        let mut dump = dump(0);
        (dump[key], dump["taken_unix_us"]) = (value, json!(1));
        dump.to_string()
    };
    let unreadable = [
        (
            std::fs::read_to_string(stored().join("rank-0.json")).unwrap()[..900].into(),
            "is cut short",
        ),
        (String::new(), "is empty"),
        (r#"{"traceEvents": []}"#.to_owned(), "is not a burnring dump"),
        (with("version", json!(2)), "has format version 2"),
        (with("rank", json!(4)), "names rank 4 in a job of 4"),
        (with("world_size", json!(u64::MAX)), "no job has"),
        (with("groups", json!([])), "unknown group"),
        (with("calls", json!("none")), "is damaged"),
    ];
    let misplaced = [
        (with("job", json!("f00")), "of another job, f00"),
        (with("calls", json!([])), "a dump of rank 0 too"),
    ];
    let (folder, right) = (edited(|_, _| {}), trace("trace", &stored()).stdout);
    let odd = folder.path().join("odd.json");
    for (index, (text, words)) in unreadable.iter().chain(&misplaced).enumerate() {
        std::fs::write(&odd, text).unwrap();
        let Finished { stdout, stderr, .. } = trace("trace", folder.path());
        assert!(stdout == right && stderr.lines().count() == 1, "{stderr}");
        assert!(stderr.contains("odd.json") && stderr.contains(words), "{stderr}");
        if index < unreadable.len() {
            assert_refused(burnring("trace").arg(&odd), words);
        }
    }
}

#[test]
fn having_nothing_to_read_or_nobody_to_ask_is_said_in_one_line() {
    let empty = TempDir::new().unwrap();
    assert_refused(burnring("trace").arg(empty.path()), "there are no dumps in");
    assert_refused(&mut burnring("trace rank-9.json"), "cannot be read");
    assert_refused(&mut burnring("trace"), "BURNRING_TRACE_DIR is off");
    assert_refused(burnring("trace --request --wait 0.5s").arg(empty.path()), "no job answered");
    assert_eq!(std::fs::read_dir(empty.path()).unwrap().count(), 0);
}

#[test]
fn the_timeline_never_replaces_a_dump() {
    let folder = edited(|_, _| {});
    let files = [0, 1, 2].map(|rank| folder.path().join(format!("rank-{rank}.json")));
    assert_refused(burnring("trace --perfetto").args(files), "is a dump");
}

#[test]
fn a_rank_that_exited_over_the_failure_is_not_blamed_for_it() {
    let folder = edited(|rank, dump| {
        let exit = json!({ "rank": 0, "lost": true, "how": "died", "seen_ns": 1 });
        if rank == 2 {
            dump["departures"] = json!([exit]);
        }
    });
    let [found, right] = [folder.path(), &stored()].map(|it| trace("trace --json", it).json());
    assert_eq!(found["waits"], right["waits"]);
}
