//! Several "hosts" on one Linux machine.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::Ipv4Addr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

/// Network namespaces joined by a bridge. Each has `lo` and an `eth0` in [`Hosts::SUBNET`].
///
/// The namespaces have no names and the bridge has a namespace of its own. So the machine's network
/// is never touched, and nothing is left however this process ends.
pub struct Hosts {
    /// The relays, if there are any.
    _cables: Vec<Box<dyn Send + Sync>>,
    hosts: Vec<Namespace>,
    switch: Namespace,
}

impl Hosts {
    /// The network that joins the hosts.
    pub const SUBNET: &str = "10.77.0.0/24";

    /// Makes `count` hosts. This needs root, iproute2 and util-linux.
    pub fn new(count: usize) -> Result<Self> {
        Self::joined_by(count, |host, switch, port| {
            let pid = host.holder.id();
            switch.ip(&[&format!("link add {port} type veth peer name eth0 netns {pid}")])?;
            Ok(None)
        })
    }

    /// Makes hosts between any two of which a round trip takes `time`. Threads of this process add
    /// it, on Linux only.
    pub fn with_round_trip(count: usize, time: Duration) -> Result<Self> {
        if time.is_zero() { Self::new(count) } else { Self::tapped(count, time, |_| ()) }
    }

    /// The same, with a `tap` that sees each frame that a host sends and may change it. A frame ends
    /// with its payload, and no checksum gives a change away.
    #[cfg(target_os = "linux")]
    pub fn tapped(
        count: usize,
        round_trip: Duration,
        tap: impl Fn(&mut [u8]) + Send + Sync + 'static,
    ) -> Result<Self> {
        use crate::relay::{Relay, device};
        let tap = std::sync::Arc::new(tap);
        Self::joined_by(count, |host, switch, port| {
            let (near, far) =
                (device(host.holder.id(), "eth0")?, device(switch.holder.id(), port)?);
            Ok(Some(Box::new(Relay::new(near, far, round_trip / 2, tap.clone())?)))
        })
    }

    #[cfg(not(target_os = "linux"))]
    fn tapped(_: usize, _: Duration, _: impl Fn(&mut [u8])) -> Result<Self> {
        bail!("only Linux has network namespaces")
    }

    /// `connect` makes a host's `eth0` and the switch's port of the given name.
    fn joined_by(
        count: usize,
        connect: impl Fn(&Namespace, &Namespace, &str) -> Result<Option<Box<dyn Send + Sync>>>,
    ) -> Result<Self> {
        ensure!((1..=254).contains(&count), "there can be 1 to 254 hosts, not {count}");
        let switch = Namespace::new()?;
        switch.ip(&["link add switch up type bridge"])?;
        let (mut hosts, mut _cables) = (Vec::new(), Vec::new());
        for index in 0..count {
            let host = Namespace::new()?;
            _cables.extend(connect(&host, &switch, &format!("port{index}"))?);
            switch.ip(&[&format!("link set port{index} master switch up")])?;
            let address = format!("address add {}/24 dev eth0", Self::address(index));
            host.ip(&[&address, "link set eth0 up", "link set lo up"])?;
            hosts.push(host);
        }
        Ok(Self { _cables, hosts, switch })
    }

    /// The address of a host.
    pub fn address(host: usize) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, 0, host as u8 + 1)
    }

    /// How many hosts there are.
    pub fn count(&self) -> usize {
        self.hosts.len()
    }

    /// Cuts a host off from the others, or connects it again. Its packets vanish with no error.
    pub fn set_connected(&self, host: usize, is_connected: bool) -> Result<()> {
        let master = if is_connected { "master switch" } else { "nomaster" };
        self.switch.ip(&[&format!("link set port{host} {master}")])
    }

    /// Limits what each host can send, and what it can receive. Headers count.
    pub fn limit_rate(&self, bits_per_second: u64) -> Result<()> {
        // The bucket must hold the 64 KiB that TCP hands over at once, and cover a late timer.
        let limit = format!("root tbf rate {bits_per_second}bit burst 128kb latency 50ms");
        self.hosts.iter().enumerate().try_for_each(|(index, host)| {
            host.run("tc", &format!("qdisc add dev eth0 {limit}"))?;
            self.switch.run("tc", &format!("qdisc add dev port{index} {limit}"))
        })
    }

    /// Sets a file of `/proc/sys/net/ipv4` on every host.
    pub fn set_ipv4_option(&self, name: &str, value: &str) -> Result<()> {
        self.hosts
            .iter()
            .try_for_each(|host| host.run("sysctl", &format!("net.ipv4.{name}={value}")))
    }

    /// A command that runs on a host. It gets SIGTERM if the thread that starts it ends.
    pub fn command(&self, host: usize, program: impl AsRef<OsStr>) -> Command {
        self.hosts[host].command(program)
    }
}

/// A namespace that lives as long as its holder, a `cat` that reads from this process.
struct Namespace {
    holder: Child,
}

impl Namespace {
    fn new() -> Result<Self> {
        let mut command = Command::new("unshare");
        command.args(["--net", "cat"]).stdin(Stdio::piped());
        let holder = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut namespace = Self { holder: holder.context("cannot run `unshare` (util-linux)")? };
        let Child { stdin: Some(input), stdout: Some(output), stderr: Some(errors), .. } =
            &mut namespace.holder
        else {
            unreachable!("all three streams are piped");
        };
        // Until `cat` echoes, the process may still be in the machine's own namespace.
        if input.write_all(b"\n").and_then(|()| output.read_exact(&mut [0])).is_err() {
            let reason = std::io::read_to_string(errors)?;
            bail!("cannot make a network namespace, which needs root: {}", reason.trim());
        }
        Ok(namespace)
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net=/proc/{}/ns/net", self.holder.id()));
        command.args(["setpriv", "--pdeathsig", "TERM", "--"]).arg(program);
        command
    }

    fn ip(&self, lines: &[&str]) -> Result<()> {
        lines.iter().try_for_each(|line| self.run("ip", line))
    }

    fn run(&self, tool: &str, line: &str) -> Result<()> {
        let package = if tool == "sysctl" { "procps" } else { "iproute2" };
        let output = self.command(tool).args(line.split(' ')).output();
        let output = output.context("cannot run `nsenter` (util-linux)")?;
        let reason = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "`{tool} {line}` ({package}) failed: {}", reason.trim());
        Ok(())
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        // Waiting closes the holder's input, which ends it.
        let _ = self.holder.wait();
    }
}
