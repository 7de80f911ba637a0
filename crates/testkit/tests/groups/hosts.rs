//! Ranks on hosts that are network namespaces.

use std::io::Read;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};

use burnring_core::Rank;
use burnring_group::ProcessGroup;
use burnring_testkit::skip_unavailable;
use xtask::Hosts;

use crate::shrink::assert_works;

const ON_A_HOST: &str = "BURNRING_TEST_ON_A_HOST";

pub(crate) struct OnHosts<'a> {
    /// Each rank's host.
    pub(crate) placement: &'a [usize],
    /// Such as `"BURNRING_TRANSPORT=tcp BURNRING_TIMEOUT=5"`.
    pub(crate) variables: &'a str,
    /// The rank that must be killed. All others must pass.
    pub(crate) casualty: Option<Rank>,
}

pub(crate) const THREE_HOSTS: OnHosts =
    OnHosts { placement: &[0, 1, 2], variables: "", casualty: None };

impl OnHosts<'_> {
    /// Runs the current test again for each rank, on its host, where it calls `test`.
    pub(crate) fn run(&self, test: impl FnOnce(ProcessGroup)) {
        self.run_on(Hosts::new, test);
    }

    /// The same on the hosts of `make`. Returns whether this is the process that ran the job.
    pub(crate) fn run_on<E: ToString>(
        &self,
        make: impl FnOnce(usize) -> Result<Hosts, E>,
        test: impl FnOnce(ProcessGroup),
    ) -> bool {
        let size = self.placement.len();
        if std::env::var_os(ON_A_HOST).is_some() {
            let group = ProcessGroup::from_env().unwrap();
            assert_works(&group, &Vec::from_iter(0..size));
            test(group);
            return false;
        }
        let skip = |why: E| skip_unavailable("several hosts", &why.to_string());
        let Ok(hosts) = make(self.placement[size - 1] + 1).map_err(skip) else { return false };
        let start = |rank: usize| {
            let settings = format!(
                "{ON_A_HOST}=1 RANK={rank} WORLD_SIZE={size} MASTER_ADDR={} BURNRING_TOKEN=secret \
                 BURNRING_TIMEOUT=100 BURNRING_TRACE_DIR=off {}",
                Hosts::address(0),
                self.variables
            );
            let mut command = hosts.command(self.placement[rank], "env");
            command.args(settings.split_whitespace()).args(["timeout", "-sKILL", "120"]);
            command.arg(std::env::current_exe().unwrap());
            command.args(["--exact", std::thread::current().name().unwrap()]);
            command.stdout(Stdio::piped()).spawn().unwrap()
        };
        let mut failures = String::new();
        for (rank, mut process) in (0..size).map(start).collect::<Vec<_>>().into_iter().enumerate()
        {
            let mut output = String::new();
            process.stdout.take().unwrap().read_to_string(&mut output).unwrap();
            let status = process.wait().unwrap();
            let is_as_planned = match self.casualty == Some(rank) {
                true => status.signal() == Some(9) || status.code() == Some(128 + 9),
                false => status.success() && output.contains("1 passed"),
            };
            if !is_as_planned {
                failures += &format!("rank {rank} failed ({status}):\n{output}\n");
            }
        }
        assert!(failures.is_empty(), "{failures}");
        true
    }
}

/// Runs `command` on this rank's host, and returns its output.
pub(crate) fn run(command: &str) -> String {
    let words: Vec<_> = command.split(' ').collect();
    let output = Command::new(words[0]).args(&words[1..]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Resets every TCP connection of this host, and returns how many there were.
pub(crate) fn reset_connections() -> usize {
    run("ss -KHt state established").lines().count()
}

/// What `ip rule` knows this host's control connection to `host` by, and its data connection.
pub(crate) fn connections_to(host: usize) -> [String; 2] {
    let address = Hosts::address(host);
    let listing = run(&format!("ss -tniHO state established dst {address}"));
    let parse = |line: &str| {
        let words: Vec<_> = line.split_whitespace().collect();
        let port = |at: usize| words[at].rsplit(':').next().unwrap();
        let count = |name| words.iter().find_map(|word| word.strip_prefix(name)?.parse().ok());
        let bytes: u64 = count("bytes_acked:").max(count("bytes_received:")).unwrap();
        (bytes, format!("to {address} ipproto tcp sport {} dport {}", port(2), port(3)))
    };
    let mut connections: Vec<_> = listing.lines().map(parse).collect();
    connections.sort();
    Vec::from_iter(connections.into_iter().map(|(_, selector)| selector))
        .try_into()
        .expect(&listing)
}
