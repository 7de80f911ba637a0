//! How ranks meet, and what they are told when they cannot.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, sleep};
use std::time::Duration;

use burnring_control::{Job, Resolved, Settings};
use burnring_core::{Bootstrap, CommResult};

use crate::harness::*;
use crate::links::link_to_all;

const BRIEF: Duration = Duration::from_secs(2);

fn join_all(settings: impl IntoIterator<Item = Settings>) -> Vec<CommResult<Member>> {
    in_parallel(settings, join)
}

fn assert_forms(settings: &Settings, world_size: usize) -> Vec<Member> {
    in_parallel(0..world_size, |rank| {
        let member = join(settings.clone().rank(rank)).unwrap();
        assert_eq!(link_to_all(&member.job).len(), world_size - 1);
        member
    })
}

#[test]
fn a_world_of_one_needs_no_port() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let member = join(job_of(1).master_port(taken.local_addr().unwrap().port())).unwrap();
    assert_eq!((member.job.rank(), member.job.host_of(0)), (0, 0));
    assert!(link_to_all(&member.job).is_empty());
}

#[test]
fn ranks_meet_in_any_order_seconds_apart() {
    let settings = job_of(3);
    let ranks = in_parallel([(2, 0), (0, 1), (1, 2)], |(rank, delay)| {
        sleep(Duration::from_secs(delay));
        let member = join(settings.clone().rank(rank)).unwrap();
        link_to_all(&member.job);
        member.job.rank()
    });
    assert_eq!(ranks, [2, 0, 1]);
}

#[test]
fn a_timeout_lists_who_is_missing_whichever_rank_runs_out_first() {
    for impatient in [0, 2] {
        let settings = job_of(6);
        let timeout = |rank| if rank == impatient { BRIEF } else { DEADLINE };
        for outcome in
            join_all([0, 2].map(|rank| settings.clone().rank(rank).connect_timeout(timeout(rank))))
        {
            assert_says(&outcome, &["ranks 1, 3-5", "did not reach rank 0 at 127.0.0.1:"]);
            assert_eq!(outcome.unwrap_err().ranks(), [1, 3, 4, 5]);
        }
    }
}

#[test]
fn an_absent_rank_0_is_named_with_its_address() {
    let port = free_ports(1);
    let outcome = join(job_of(2).rank(1).master_port(port).connect_timeout(BRIEF / 10));
    assert_says(&outcome, &[&format!("rank 1 could not connect to rank 0 at 127.0.0.1:{port}")]);
}

#[test]
fn a_taken_port_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let settings = job_of(2).master_port(port);
    let outcome = join(settings.clone().rank(0));
    assert_says(&outcome, &[&format!("port {port}"), "in use", "MASTER_PORT"]);
    let outcome = join(settings.rank(1).connect_timeout(BRIEF / 10));
    assert_says(&outcome, &["could not connect to rank 0", "timed out"]);
}

#[test]
fn two_processes_that_claim_one_rank_fail_the_job() {
    let settings = job_of(3);
    for outcome in join_all([0, 1, 1].map(|rank| settings.clone().rank(rank))) {
        assert_says(&outcome, &["two processes claim rank 1"]);
    }
}

#[test]
fn ranks_that_disagree_are_all_told_on_what() {
    type Change = fn(Settings) -> Settings;
    let cases: [(Change, &str, &str); 4] = [
        (|it| it.encryption("0"), "rank 0 has on and rank 2 has off", "BURNRING_ENCRYPTION"),
        (|it| it.world_size(4), "rank 0 has 3 and rank 2 has 4", "WORLD_SIZE"),
        (|it| it.backend("MPI"), "rank 0 has native and rank 2 has mpi", "BURNRING_BACKEND"),
        (|it| it.transport("tcp"), "rank 0 has auto and rank 2 has tcp", "BURNRING_TRANSPORT"),
    ];
    for (change, difference, variable) in cases {
        let settings = job_of(3);
        let [first, second, third] = [0, 1, 2].map(|rank| settings.clone().rank(rank));
        for outcome in join_all([first, second, change(third)]) {
            assert_says(&outcome, &[difference, variable]);
        }
    }
}

#[test]
fn both_sides_report_another_protocol_version() {
    const FUTURE: &[u8] = b"burnring\x63\x00";
    let newer = TcpListener::bind("127.0.0.1:0").unwrap();
    let settings = job_of(2).rank(1).master_port(newer.local_addr().unwrap().port());
    let caller = thread::spawn(|| join(settings));
    let (mut stream, _) = newer.accept().unwrap();
    stream.write_all(FUTURE).unwrap();
    assert_says(&caller.join().unwrap(), &["protocol version 99", "same release"]);

    let port = free_ports(1);
    let settings = job_of(2).rank(0).master_port(port).connect_timeout(BRIEF);
    let listener = thread::spawn(|| join(settings));
    let mut stream = eventually(|| TcpStream::connect(("127.0.0.1", port)).ok());
    stream.write_all(FUTURE).unwrap();
    let mut reply = [0; 10];
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"burnring\x03\x00");
    assert_says(&listener.join().unwrap(), &["rank 1", "protocol version 99"]);
}

#[test]
fn loopback_works_in_every_spelling() {
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    if !has_ipv6 {
        burnring_testkit::skip_unavailable("IPv6", "this machine has no ::1");
    }
    let port = free_ports(1);
    let with_port = [format!("localhost:{port}"), format!("[::1]:{port}")];
    for address in ["localhost", "127.0.0.1", "::1", "[::1]", &with_port[0], &with_port[1]] {
        if has_ipv6 || !address.contains("::") {
            let settings = Settings::new().ignore_environment().world_size(2).master_addr(address);
            let has_port = address.ends_with(&port.to_string());
            let settings = if has_port { settings } else { settings.master_port(port) };
            let members = assert_forms(&settings.connect_timeout(DEADLINE), 2);
            assert_eq!(members[1].job.local_address().is_ipv6(), address.contains("::"));
        }
    }
}

#[test]
fn jobs_that_follow_each_other_on_one_port_share_nothing() {
    let settings = job_of(3);
    let values = in_parallel(0..3, |rank| {
        let mut earlier = Vec::new();
        Vec::from_iter((0..6).map(|round| {
            let member = join(settings.clone().rank(rank)).unwrap();
            if rank == 1 {
                member.job.store().set("round", [round]).unwrap();
            }
            let value = member.job.store().get_from(1, "round").unwrap()[0];
            // Half of the jobs live on beside the next.
            earlier.extend(Some(member).filter(|_| round % 2 == 0));
            value
        }))
    });
    assert_eq!(values, [[0, 1, 2, 3, 4, 5]; 3]);
}

#[test]
fn two_launches_that_derive_the_same_ports_never_mix() {
    let first = free_ports(8);
    let ranks = [("7", 1), ("8", 1), ("7", 0), ("8", 0), ("8", 2), ("7", 2)];
    let secrets = in_parallel(ranks.into_iter().zip(0..), |((job, rank), turn)| {
        sleep(Duration::from_millis(50) * turn);
        let variables = format!("SLURM_JOB_ID={job} SLURM_PROCID={rank} SLURM_NTASKS=3");
        let settings = with_variables(&variables).port_range(first..=first + 7);
        let member = join(settings.connect_timeout(DEADLINE)).unwrap();
        member.job.secret("job")
    });
    assert_eq!(
        [secrets[2], secrets[5], secrets[3], secrets[4]],
        [0, 0, 1, 1].map(|at| secrets[at])
    );
    assert_ne!(secrets[0], secrets[1]);
}

#[test]
fn a_process_with_another_job_id_is_kept_out() {
    let shared = job_of(2);
    let with_variable = |id: &'static str| {
        let lookup = move |name: &str| (name == "BURNRING_JOB_ID").then(|| id.to_owned());
        shared.clone().environment(lookup).rank(1)
    };
    thread::scope(|scope| {
        let first = scope.spawn(|| join(shared.clone().rank(0).job_id("ours")).unwrap());
        eventually(|| {
            let error = join(with_variable("theirs").connect_timeout(BRIEF)).unwrap_err();
            error.to_string().contains("belongs to another job").then_some(())
        });
        let second = join(with_variable("ours")).unwrap();
        assert_eq!(first.join().unwrap().job.secret("job"), second.job.secret("job"));
    });
}

#[test]
fn a_port_range_that_is_too_narrow_fails_every_rank() {
    let port = free_ports(2);
    let settings = job_of(3).port_range(port..=port + 1);
    for outcome in join_all([0, 1, 2].map(|rank| settings.clone().rank(rank))) {
        assert_says(&outcome, &["cannot listen", "BURNRING_PORT_RANGE"]);
    }
}

#[test]
fn given_addresses_form_a_job_with_no_master() {
    let among = |addresses: &[String], rank| {
        let settings = Resolved::new(&job_of(3).rank(rank))?;
        Job::from_addresses(addresses, &settings, Arc::<Recorder>::default())
    };
    let port = free_ports(3);
    let addresses = [("localhost", 0), ("127.0.0.1", 1), ("localhost", 2)]
        .map(|(host, offset)| format!("{host}:{}", port + offset));
    for _ in 0..2 {
        let links = in_parallel(0..3, |rank| link_to_all(&among(&addresses, rank).unwrap()).len());
        assert_eq!(links, [2; 3]);
    }
    let [a, b, _] = addresses;
    assert_says(&among(std::slice::from_ref(&a), 0), &["1 addresses for a world of 3"]);
    assert_says(&among(&[a.clone(), b.clone(), a.clone()], 0), &["ranks 0 and 2 both"]);
    assert_says(&among(&[a, b, "localhost".into()], 0), &["rank 2", "no port"]);
}
