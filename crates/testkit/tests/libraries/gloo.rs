use burnring_core::{ErrorKind, ReduceOp};
use burnring_group::{DistributedBackend::Gloo, ProcessGroup};
use burnring_testkit::conformance::check_backend;

use crate::job::{failures_to_join, is_built, run};

#[test]
fn up_to_eleven_threads_conform() {
    if is_built(Gloo) {
        check_backend("gloo");
    }
}

#[test]
fn a_rank_that_asks_for_another_backend_is_refused() {
    if !is_built(Gloo) {
        return;
    }
    for error in failures_to_join(&["gloo", "native"]) {
        assert_eq!(error.kind(), ErrorKind::Startup, "{error}");
        assert!(error.to_string().contains("gloo and rank 1 has native"), "{error}");
    }
}

/// The local addresses of this process's TCP sockets over IPv4.
#[cfg(target_os = "linux")]
fn own_sockets() -> Vec<std::net::Ipv4Addr> {
    let links = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let own: Vec<_> = links.filter_map(|link| std::fs::read_link(link.path()).ok()).collect();
    let table = std::fs::read_to_string("/proc/self/net/tcp").unwrap();
    let address = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        own.contains(&format!("socket:[{}]", fields[9]).into())
            .then(|| u32::from_str_radix(&fields[1][..8], 16).unwrap().to_ne_bytes().into())
    };
    table.lines().skip(1).filter_map(address).collect()
}

#[test]
#[cfg(target_os = "linux")]
fn a_job_on_one_host_stays_on_loopback() {
    run(Gloo, 3, |group| {
        let _other = group.duplicate().unwrap();
        let sockets = own_sockets();
        // Two for each group. Control connections within a host are Unix sockets.
        assert!(sockets.len() >= 4 && sockets.iter().all(|ip| ip.is_loopback()), "{sockets:?}");
        assert_eq!(group.all_reduce(vec![1_u8], ReduceOp::Sum), Ok(vec![3]));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn several_hosts_connect_on_the_chosen_interface() {
    use std::process::Stdio;

    const ROLE: &str = "BURNRING_TEST_GLOO_HOST";
    if std::env::var_os(ROLE).is_some() {
        let group = ProcessGroup::from_env().unwrap();
        let chosen = || own_sockets().iter().filter(|ip| ip.octets()[..3] == [10, 78, 0]).count();
        let (before, all_before) = (chosen(), own_sockets().len());
        let other = group.duplicate().unwrap();
        assert_eq!((chosen() - before, own_sockets().len() - all_before), (2, 2));
        assert_eq!(other.all_reduce(vec![group.rank() as u8], ReduceOp::Sum), Ok(vec![3]));
        return;
    }
    let Some(hosts) = is_built(Gloo).then(|| crate::job::hosts(3)).flatten() else { return };
    let start = |host: usize| {
        let second = format!("address add 10.78.0.{}/24 dev eth0", host + 1);
        assert!(hosts.command(host, "ip").args(second.split(' ')).status().unwrap().success());
        let mut command = hosts.command(host, std::env::current_exe().unwrap());
        command.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]);
        command.stderr(Stdio::piped());
        command.envs([(ROLE, "1"), ("RANK", &host.to_string()), ("WORLD_SIZE", "3")]);
        command.envs([("MASTER_ADDR", "10.78.0.1"), ("BURNRING_IFNAME", "10.78.0.0/24")]);
        command.envs([("BURNRING_BACKEND", "gloo"), ("BURNRING_TOKEN", "a token")]);
        command.env("BURNRING_TIMEOUT", "120").stdout(Stdio::piped()).spawn().unwrap()
    };
    for (rank, process) in [0, 1, 2].map(start).into_iter().enumerate() {
        let output = process.wait_with_output().unwrap();
        let output = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.contains("go through Gloo, in the clear"), rank == 0, "{output}");
        assert!(output.contains("1 passed"), "{output}");
    }
}
