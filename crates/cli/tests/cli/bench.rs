//! `burnring bench` on real processes. It checks every value, so success means right results.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::support::*;

fn number(row: &Value, key: &str) -> f64 {
    row[key].as_f64().unwrap()
}

#[test]
fn every_collective_is_measured_on_both_transports() {
    for transport in ["shm", "tcp"] {
        let mut command = burnring(&format!("bench -n 3 -c all --sizes 1,3M {QUICK} --json"));
        let report = finish(command.env("BURNRING_TRANSPORT", transport)).success().json();
        assert_eq!((&report["world_size"], &report["hosts"]), (&json!(3), &json!(1)));
        assert_eq!((&report["version"], &report["transports"]), (&json!(1), &json!([transport])));
        assert!(number(&report, "form_seconds") > 0.0);
        assert!(report["extra_memory_bytes"][2].as_u64().unwrap() > 0);

        let rows = report["results"].as_array().unwrap();
        assert_eq!(rows.len(), 9 * 2 + 1);
        for row in rows {
            let (smallest, factor) = match row["collective"].as_str().unwrap() {
                "all-reduce" => (4, 4.0 / 3.0),
                "broadcast" | "reduce" | "ping-pong" => (4, 1.0),
                "barrier" => (0, 1.0),
                _ => (12, 2.0 / 3.0),
            };
            assert!(row["bytes"] == smallest || row["bytes"] == 3 << 20, "{row}");
            let bandwidth = number(row, "bytes") / number(row, "time_us") / 1e3;
            let near = |key, right: f64| (number(row, key) - right).abs() <= right * 1e-9;
            assert!(near("algorithm_bandwidth_gb_s", bandwidth), "{row}");
            assert!(near("bus_bandwidth_gb_s", bandwidth * factor), "{row}");
        }
    }
}

#[test]
fn every_collective_is_measured_in_a_shared_buffer() {
    let flags = format!("-c all --sizes 1,3M --shared-buffer {QUICK} --json");
    let report = finish(&mut burnring(&format!("bench -n 3 {flags}"))).success().json();
    assert_eq!(report["shared_buffer"], true);
    assert_eq!(report["results"].as_array().unwrap().len(), 9 * 2 + 1);
}

#[test]
fn every_type_and_reduction_is_checked() {
    let cases = "double,product,f64 fp16,avg,f16 bfloat16,sum,bf16 float32,min,f32 i64,max,i64 \
                 int32,mean,i32 i16,band,i16 i8,sum,i8 u64,bor,u64 u32,bxor,u32 u16,prod,u16 uint8,mean,u8";
    for case in cases.split(' ') {
        let [dtype, op, name] = case.split(',').collect::<Vec<_>>()[..] else { panic!("{case}") };
        let flags = format!("-c all_reduce,ReduceScatter -s 20K -d {dtype} -o {op} {QUICK}");
        let report = finish(&mut burnring(&format!("bench -n 5 --json {flags}"))).success().json();
        assert_eq!(report["dtype"], name);
    }
}

#[test]
fn the_table_is_printed_once_under_a_launcher() {
    let mut command = burnring("run -n 3 --no-prefix --");
    command.arg(BURNRING).args(format!("bench --sizes 1K..4K 1MiB {QUICK}").split(' '));
    let table = String::from_utf8(finish(&mut command).success().stdout).unwrap();
    let rows = table.lines().filter(|line| !line.starts_with('#'));
    let sizes: Vec<_> = rows.map(|row| row.split_whitespace().nth(3).unwrap()).collect();
    assert_eq!(sizes, ["256", "512", "1024", "262144"], "{table}");
    assert_eq!(table.matches("all values were right").count(), 1);
}

#[test]
fn sixty_four_processes_all_reduce() {
    let mut command = burnring(&format!("bench -n 64 --sizes 8,4K,1M {QUICK} --json"));
    let report = finish(&mut command).success().json();
    assert_eq!((&report["world_size"], &report["transports"]), (&json!(64), &json!(["shm"])));
    assert_eq!(report["results"].as_array().unwrap().len(), 3);
}

#[test]
fn bad_flags_are_refused_in_one_line() {
    for (flags, expected) in [
        ("-n 3 --sizes 4X", "not a list of sizes"),
        ("-n 3 --dtype bool", "not a type to benchmark"),
        ("-n 3 --op xor", "not a reduction"),
        ("-n 3 --op bitand", "bitwise reductions take integers"),
        ("-n 3 -c scan", "not a collective"),
        ("-n 3 --samples 0", "at least one sample"),
        ("-n 0", "from 1 to 1024"),
        ("-c ping-pong", "at least 2 ranks"),
        ("--sizes 8000T", "use smaller sizes"),
    ] {
        assert_refused(&mut burnring(&format!("bench {flags}")), expected);
    }
}

#[test]
fn a_group_that_cannot_form_is_explained_in_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, free) = (taken.local_addr().unwrap().port().to_string(), free_port());
    for (rank, port, expected) in [
        ("3", &free, "RANK"),
        ("0", &taken, taken.as_str()),
        ("0", &free, "ranks 1-2"),
        ("1", &free, &format!("127.0.0.1:{free}")),
    ] {
        let mut command = burnring("bench");
        command.envs([("RANK", rank), ("WORLD_SIZE", "3"), ("MASTER_PORT", port)]);
        command.envs([("MASTER_ADDR", "127.0.0.1"), ("BURNRING_CONNECT_TIMEOUT", "1")]);
        assert_refused(&mut command, expected);
    }
}
