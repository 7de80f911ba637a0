use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A host, by name or by IP address, and a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// A name or an IP address, without brackets.
    pub host: String,
    /// The port.
    pub port: u16,
}

impl Address {
    /// Splits `host`, `host:port`, `::1`, `[::1]` or `[::1]:port`. A leading `tcp://` is skipped.
    ///
    /// The error says what is wrong with the text.
    pub fn split(text: &str) -> Result<(String, Option<u16>), &'static str> {
        let text = text.trim();
        let text = text.strip_prefix("tcp://").unwrap_or(text);
        let is_ipv6 = |host: &str| host.split('%').next().is_some_and(is_ipv6_literal);
        let (host, port) = match text.rsplit_once(':') {
            Some((host, port)) if !is_ipv6(text) && !text.ends_with(']') => (host, Some(port)),
            _ => (text, None),
        };
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_name = (1..=253).contains(&host.len())
            && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
        if !is_name && !is_ipv6(host) {
            return Err("expected a host's name or IP address, such as node1, 10.0.0.5 or [::1]");
        }
        let port = port.map(|port| port.parse().ok().filter(|port| *port != 0));
        let port = port.map(|port| port.ok_or("expected a port from 1 to 65535 after the colon"));
        Ok((host.to_owned(), port.transpose()?))
    }

    /// The host's IP address, if it was given as one.
    pub fn ip(&self) -> Option<IpAddr> {
        self.host.parse::<IpAddr>().ok().map(|ip| ip.to_canonical())
    }

    /// Whether the host is loopback on every machine. A name such as the machine's own is not,
    /// though it may resolve to 127.0.1.1 here.
    pub fn is_loopback(&self) -> bool {
        self.ip().is_some_and(|ip| ip.is_loopback()) || self.host.eq_ignore_ascii_case("localhost")
    }

    /// Looks the host up. An IP address needs no resolver.
    pub async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Some(ip) = self.ip() {
            return Ok(vec![SocketAddr::new(ip, self.port)]);
        }
        let name = (self.host.clone(), self.port);
        Ok(tokio::task::spawn_blocking(move || name.to_socket_addrs()).await??.collect())
    }
}

fn is_ipv6_literal(text: &str) -> bool {
    text.parse::<Ipv6Addr>().is_ok()
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_canonical().to_string(), port: address.port() }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_people_write_them() {
        for (text, host, port) in [
            ("node-1.example", "node-1.example", None),
            (" 10.0.0.5:29500\n", "10.0.0.5", Some(29500)),
            ("tcp://node1:80", "node1", Some(80)),
            ("::1", "::1", None),
            ("[::1]", "::1", None),
            ("[::1]:7", "::1", Some(7)),
            ("fe80::1%eth0", "fe80::1%eth0", None),
        ] {
            assert_eq!(Address::split(text), Ok((host.to_owned(), port)), "{text}");
        }
        for text in ["", ":80", "a b", "node:", "node:0", "node:65536", "[::1", "http://node"] {
            assert!(Address::split(text).is_err(), "{text}");
        }
    }
}
