//! Runs `gpu-all-reduce`, and holds it to the one figure that no machine changes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::job;

/// Copies of small things, such as headers, come to less than this share of the payload.
const NO_COPY: f64 = 0.05;

#[derive(Deserialize)]
struct Report {
    mib: u32,
    routes: Vec<Route>,
}

#[derive(Deserialize)]
struct Route {
    route: String,
    median_ms: f64,
    speedup: f64,
    own_host_copies: Option<f64>,
}

pub(crate) fn run(adapter: usize, deadline: Duration) -> Result<String> {
    let own = std::env::current_exe().context("cannot find this program's own file")?;
    let name = format!("gpu-all-reduce{}", std::env::consts::EXE_SUFFIX);
    let mut command = job::command(own.with_file_name(name));
    command.args(["--json", &format!("--adapter={adapter}")]);
    let mut lines = Vec::new();
    if cfg!(debug_assertions) {
        command.args(["--mib=8", "--rounds=3"]);
        lines.push("these times are of an unoptimised build: use --release".to_owned());
    }
    let Report { mib, routes } = serde_json::from_str(&job::run(vec![command], deadline)?)?;

    for Route { route, median_ms, speedup, own_host_copies } in routes {
        let copies = own_host_copies.map(|count| count.max(0.0));
        let counted = copies.map_or("not counted".to_owned(), |count| format!("{count:.2}"));
        let line = format!(
            "{mib} MiB {route}: {median_ms:.1} ms, {speedup:.2} times plain's speed, host copies of \
             its own: {counted}"
        );
        ensure!(route != "imported" || copies.is_none_or(|count| count < NO_COPY), "{line}");
        lines.push(line);
    }
    Ok(lines.join("\n"))
}
