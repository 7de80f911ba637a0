//! What the figures were measured on.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Machine {
    pub(super) cpu: String,
    /// The hardware threads that may be used, with those of one core side by side.
    pub(super) cores: Vec<usize>,
    memory: String,
    pub(super) kernel: String,
    load_at_start: String,
    tcp_congestion_control: String,
    commit: String,
    rustc: String,
    /// The variables that burnring's ranks inherit, but for secrets.
    pub(super) burnring_variables: BTreeMap<String, String>,
}

impl Machine {
    pub(super) fn describe() -> Result<Self> {
        let allowed = sched_getaffinity(None).context("cannot tell which cores may be used")?;
        let mut cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&it| allowed.is_set(it)).collect();
        cores.sort_by_cached_key(|core| {
            let siblings =
                read(&format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"));
            siblings.split([',', '-']).next().and_then(|first| first.parse::<usize>().ok())
        });
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        let is_setting = |name: &str| {
            // The benchmark sets the first five itself, and the ranks do not read the last.
            let ignored = ["BACKEND", "TRANSPORT", "ENCRYPTION", "IFNAME", "TOKEN", "TEST_"];
            name.strip_prefix("BURNRING_")
                .is_some_and(|rest| !ignored.iter().any(|start| rest.starts_with(start)))
        };
        Ok(Self {
            cpu: field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into()),
            cores,
            memory: field("/proc/meminfo", "MemTotal").unwrap_or_default(),
            kernel: format!("Linux {}", read("/proc/sys/kernel/osrelease")),
            load_at_start: read("/proc/loadavg"),
            tcp_congestion_control: read("/proc/sys/net/ipv4/tcp_congestion_control"),
            commit: output_of("git", &["describe", "--always", "--dirty"]),
            rustc: output_of("rustc", &["--version"]),
            burnring_variables: variables.filter(|(name, _)| is_setting(name)).collect(),
        })
    }
}

fn read(path: &str) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = read(path);
    let (_, value) = text.lines().find(|line| line.starts_with(name))?.split_once(':')?;
    Some(value.trim().to_owned())
}

fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().map(|output| output.stdout);
    String::from_utf8_lossy(&output.unwrap_or_default()).trim().to_owned()
}
