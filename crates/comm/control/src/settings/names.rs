//! Refuses a misspelt variable, which would otherwise leave its setting at the default.

use burnring_core::CommResult;

use crate::Notes;
use crate::errors::invalid;

const PREFIX: &str = "BURNRING_";

/// Left to tests, benchmarks and their tools.
const TEST_PREFIX: &str = "BURNRING_TEST_";

/// What users set, for any crate of burnring.
const SETTINGS: &[&str] = &[
    "BURNRING_ADVERTISE_ADDR",
    "BURNRING_ALGORITHM",
    "BURNRING_BACKEND",
    "BURNRING_CONNECT_TIMEOUT",
    "BURNRING_DEVICE",
    "BURNRING_ENCRYPTION",
    "BURNRING_GATEWAY_TOKEN",
    "BURNRING_GPU_ROUTE",
    "BURNRING_GPU_VALIDATION",
    "BURNRING_HEARTBEAT_TIMEOUT",
    "BURNRING_IFNAME",
    "BURNRING_INSECURE",
    "BURNRING_JOB_ID",
    "BURNRING_JOIN",
    "BURNRING_MIN_RANKS",
    "BURNRING_PORT_RANGE",
    "BURNRING_TIMEOUT",
    "BURNRING_TOKEN",
    "BURNRING_TOKEN_FILE",
    "BURNRING_TRACE_DIR",
    "BURNRING_TRANSPORT",
];

/// Settings that have PyTorch's names, to which users may add the prefix by mistake.
const UNPREFIXED: &[&str] = &["LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT", "RANK", "WORLD_SIZE"];

/// What `burnring run` sets for the library.
const INTERNAL: &[&str] =
    &["BURNRING_HOSTS_FILE", "BURNRING_JOIN_RECEIPT", "BURNRING_LAUNCHER", Notes::VARIABLE];

/// Fails if this process has a variable that looks like a setting and is none.
pub fn check_variable_names() -> CommResult<()> {
    let set = std::env::vars_os().filter(|(_, value)| !value.to_string_lossy().trim().is_empty());
    let names = set.map(|(name, _)| name.to_string_lossy().into_owned());
    // Windows finds a variable in any case.
    check(&Vec::from_iter(names.map(|name| if cfg!(windows) { name.to_uppercase() } else { name })))
}

fn check(names: &[String]) -> CommResult<()> {
    let misspelt = names.iter().filter(|name| is_misspelt(name) && !is_service_link(name, names));
    // The value may be a token, so it is not shown.
    let problem = |name: &String| format!("{name} is no setting: did you mean {}?", nearest(name));
    let mut problems = Vec::from_iter(misspelt.map(problem));
    problems.sort();
    if problems.is_empty() {
        return Ok(());
    }
    let them = if problems.len() == 1 { "it" } else { "them" };
    Err(invalid(format!("{} Rename or unset {them}", problems.join(" "))))
}

fn is_misspelt(name: &str) -> bool {
    if SETTINGS.contains(&name) || INTERNAL.contains(&name) || name.starts_with(TEST_PREFIX) {
        return false;
    }
    let upper = name.to_uppercase();
    // The slip may be in the prefix: one letter that is missing, added, wrong or out of place.
    let is_near = |known: &&str| {
        upper.len().abs_diff(known.len()) <= 1
            && upper.len() + known.len() - 2 * common_letters(&upper, known) <= 2
    };
    name.starts_with(PREFIX) || SETTINGS.iter().any(is_near)
}

/// Kubernetes describes a service such as `burnring-master` to every pod of its namespace, in
/// variables that start with `BURNRING_MASTER_SERVICE_` and `BURNRING_MASTER_PORT`.
fn is_service_link(name: &str, names: &[String]) -> bool {
    let services = names.iter().filter_map(|name| name.strip_suffix("_SERVICE_HOST"));
    services.filter_map(|service| name.strip_prefix(service)).any(|rest| {
        let port = rest.strip_prefix("_PORT_");
        rest == "_PORT"
            || rest.starts_with("_SERVICE_")
            || port.is_some_and(|port| port.starts_with(|it: char| it.is_ascii_digit()))
    })
}

fn nearest(name: &str) -> &'static str {
    let name = name.to_uppercase();
    let own = name.split_once('_').map_or(name.as_str(), |(_, rest)| rest);
    let likeness = |known: &&str| {
        let known = known.strip_prefix(PREFIX).unwrap_or(known);
        1000 * common_letters(own, known) / (own.len() + known.len())
    };
    SETTINGS.iter().chain(UNPREFIXED).copied().max_by_key(likeness).unwrap_or_default()
}

/// The length of the longest common subsequence.
fn common_letters(a: &str, b: &str) -> usize {
    let mut row = vec![0; b.len() + 1];
    for letter in a.bytes() {
        let mut diagonal = 0;
        for (at, other) in b.bytes().enumerate() {
            let longest = if letter == other { diagonal + 1 } else { row[at].max(row[at + 1]) };
            diagonal = std::mem::replace(&mut row[at + 1], longest);
        }
    }
    row[b.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_all(names: &str) -> CommResult<()> {
        check(&Vec::from_iter(names.split_whitespace().map(str::to_owned)))
    }

    #[test]
    fn the_nearest_setting_is_named() {
        for (wrong, right) in [
            ("BURNRING_TIMOEUT", "BURNRING_TIMEOUT"),
            ("BURNRING_HEARTBEAT", "BURNRING_HEARTBEAT_TIMEOUT"),
            ("BURNRING_TOKENFILE", "BURNRING_TOKEN_FILE"),
            ("BURNRING_SOCKET_IFNAME", "BURNRING_IFNAME"),
            ("BURNRING_MASTER_PORT", "MASTER_PORT"),
            ("BURNING_TOKEN", "BURNRING_TOKEN"),
            ("BURN_RING_BACKEND", "BURNRING_BACKEND"),
            ("burnring_device", "BURNRING_DEVICE"),
        ] {
            let error = check_all(wrong).unwrap_err().to_string();
            assert!(error.contains(&format!("{wrong} is no setting: did you mean {right}?")));
        }
    }

    #[test]
    fn other_programs_variables_pass() {
        check_all("BURN_DEVICE BURNRING BURNRING_TEST_ANYTHING burnring_folder RANK").unwrap();
        let links =
            "BURNRING_SERVICE_HOST BURNRING_SERVICE_PORT BURNRING_PORT BURNRING_PORT_80_TCP";
        check_all(links).unwrap();
        check_all(&format!("{links} BURNRING_PORT_RANG")).unwrap_err();
        check_all("BURNRING_PORT").unwrap_err();
    }

    #[test]
    fn the_settings_are_those_that_are_documented() {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../docs/settings.md");
        let page = std::fs::read_to_string(page).unwrap();
        let quoted = Vec::from_iter(page.split('`').skip(1).step_by(2));
        for name in SETTINGS.iter().chain(INTERNAL) {
            assert!(quoted.contains(name), "{name} is not documented");
        }
        let rows = page.lines().filter(|line| line.starts_with('|'));
        for name in rows.filter_map(|row| row.split('`').nth(3)) {
            assert!(!is_misspelt(name), "{name} is refused");
        }
    }
}
