//! Reads the text of a setting. Each error says what was expected.

use std::ops::RangeInclusive;
use std::time::Duration;

use burnring_core::plan::Algorithm;
use burnring_tcp::{Address, Encryption};

/// Longer timeouts are cut to this, so that adding one to the present time cannot overflow.
const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(super) fn count(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|count| *count != 0).ok_or("expected a whole number, 1 or more")
}

pub(super) fn port(text: &str) -> Result<u16, &'static str> {
    text.trim().parse().ok().filter(|port| *port != 0).ok_or("expected a port from 1 to 65535")
}

pub(super) fn port_range(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
    match (port(first), port(last)) {
        (Ok(first), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("expected a first and a last port, such as 30000-30099"),
    }
}

pub(super) fn host(text: &str) -> Result<String, &'static str> {
    match Address::split(text)? {
        (host, None) => Ok(host),
        _ => Err("expected a host without a port; BURNRING_PORT_RANGE chooses the port"),
    }
}

pub(super) fn algorithm(text: &str) -> Result<Option<Algorithm>, &'static str> {
    // Its name in earlier releases.
    let text = if text.eq_ignore_ascii_case("riding") { "eager" } else { text };
    let named = Algorithm::ALL.into_iter().find(|it| text.eq_ignore_ascii_case(it.name()));
    match named {
        None if !text.eq_ignore_ascii_case("auto") => {
            Err("expected auto, eager, direct, ring or hosts")
        }
        named => Ok(named),
    }
}

pub(super) fn flag(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "1" | "true" | "yes" | "on" => Ok(true),
        "0" | "false" | "no" | "off" => Ok(false),
        _ => Err("expected 1 or 0"),
    }
}

pub(super) fn encryption(text: &str) -> Result<Encryption, &'static str> {
    match flag(text) {
        Ok(true) => Ok(Encryption::On),
        Ok(false) => Ok(Encryption::Off),
        Err(_) if text.eq_ignore_ascii_case("always") => Ok(Encryption::Always),
        Err(_) => Err("expected on, always or off"),
    }
}

pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    match text.strip_suffix('s').unwrap_or(text).trim_end().parse::<f64>() {
        Ok(seconds) if seconds >= 0.001 => {
            Ok(Duration::from_secs_f64(seconds.min(TEN_YEARS.as_secs_f64())))
        }
        _ => Err("expected a number of seconds from 0.001 up, such as 30 or 0.5"),
    }
}
