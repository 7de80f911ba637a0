use std::fmt;

use burnring::device::Adapter;
use serde::Serialize;

/// One all-reduce.
pub(crate) struct Sample {
    pub(crate) seconds: f64,
    pub(crate) bytes_copied: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct Report {
    adapter: Adapter,
    ranks: usize,
    mib: u32,
    routes: Vec<Row>,
    /// The same collective on a `SharedBuffer`, with no GPU.
    host_only: Row,
    why_not_imported: Option<String>,
}

#[derive(Serialize)]
pub(crate) struct Row {
    route: &'static str,
    median_ms: f64,
    /// How many times as fast as the first route.
    speedup: f64,
    /// How often the host copied the payload.
    host_copies: Option<f64>,
    /// Those beyond what the collective makes with no GPU.
    own_host_copies: Option<f64>,
}

impl Row {
    pub(crate) fn new(route: &'static str, samples: &[Sample], payload_bytes: usize) -> Self {
        let mut seconds: Vec<f64> = samples.iter().map(|sample| sample.seconds).collect();
        seconds.sort_by(f64::total_cmp);
        let copied: Option<f64> = samples.iter().map(|sample| sample.bytes_copied).sum();
        let host_copies = copied.map(|bytes| bytes / (samples.len() * payload_bytes) as f64);
        let median_ms = seconds[seconds.len() / 2] * 1e3;
        Self { route, median_ms, speedup: 1.0, host_copies, own_host_copies: None }
    }
}

impl Report {
    pub(crate) fn new(
        adapter: Adapter,
        (ranks, mib): (usize, u32),
        mut routes: Vec<Row>,
        mut host_only: Row,
        why_not_imported: Option<String>,
    ) -> Self {
        let (first_ms, needed) = (routes[0].median_ms, host_only.host_copies);
        for row in routes.iter_mut().chain([&mut host_only]) {
            row.speedup = first_ms / row.median_ms;
            row.own_host_copies = row.host_copies.zip(needed).map(|(all, needed)| all - needed);
        }
        Self { adapter, ranks, mib, routes, host_only, why_not_imported }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { adapter, ranks, mib, .. } = self;
        writeln!(f, "All-reduce of {mib} MiB of f32 on {ranks} ranks, on {adapter}")?;
        write!(f, "route       median (ms)  times plain's speed  host copies  of its own")?;
        let copies = |count: Option<f64>| {
            count.map_or("-".into(), |count| format!("{count:.2}").replace("-0.00", "0.00"))
        };
        for row in self.routes.iter().chain([&self.host_only]) {
            write!(f, "\n{:<10}{:>13.1}{:>21.2}", row.route, row.median_ms, row.speedup)?;
            write!(f, "{:>13}{:>12}", copies(row.host_copies), copies(row.own_host_copies))?;
        }
        if let Some(why) = &self.why_not_imported {
            write!(f, "\nThe imported route did not run, since {why}.")?;
        }
        if adapter.is_software {
            write!(f, "\nThese figures are of a software adapter, and say little of a GPU.")?;
        }
        Ok(())
    }
}
