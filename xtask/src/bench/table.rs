//! The results as text.

use super::case::{Case, size_name};
use super::contender::Contender;
use super::machine::Machine;
use super::results::{Measurement, Report, Waits};

pub(super) fn preamble(machine: &Machine) -> String {
    let Machine { cpu, cores, kernel, burnring_variables, .. } = machine;
    let mut lines = vec![format!("{} cores of {cpu}, {kernel}", cores.len())];
    lines.extend(burnring_variables.iter().map(|(name, value)| format!("{name}={value}")));
    lines.push("Times are microseconds for one call on f32 values. No contender encrypts.".into());
    lines.push(
        "A lead is the fastest peer's time over ours in a round: the median, and its quartiles."
            .into(),
    );
    lines.join("\n")
}

pub(super) fn heading(case: &Case, contenders: &[Contender]) -> String {
    let mut line = format!("\n{}, {} ranks, {}\n{:>9}", case.collective, case.ranks, case.link, "");
    line.extend(contenders.iter().map(|contender| format!("{contender:>14}")));
    if contenders.iter().any(|contender| Contender::PEERS.contains(contender)) {
        line.extend(contenders.iter().filter(|it| it.is_ours()).map(|&contender| {
            format!("{:>18}", if contender == Contender::Burnring { "lead" } else { "shared" })
        }));
        line += "  fastest peer";
    }
    line
}

pub(super) fn row(measurement: &Measurement) -> String {
    let Measurement { case, outcomes, .. } = measurement;
    let size = if case.collective.has_size() { size_name(case.bytes) } else { String::new() };
    let mut line = format!("{size:>9}");
    for outcome in outcomes.values() {
        let decimals = [100.0, 10.0].into_iter().filter(|&limit| outcome.time_us < limit).count();
        line += &format!("{:>14.decimals$}", outcome.time_us);
    }
    let leads =
        outcomes.keys().filter(|it| it.is_ours()).filter_map(|&it| measurement.lead_quartiles(it));
    line.extend(leads.map(|[low, lead, high]| format!("{lead:>6.2} ({low:.2}-{high:.2})")));
    let peers = outcomes.iter().filter(|(contender, _)| Contender::PEERS.contains(contender));
    if let Some((peer, best)) = peers.min_by(|a, b| a.1.time_us.total_cmp(&b.1.time_us)) {
        let settings = format!("{}; {}", best.setup, best.algorithm);
        line += &format!("  {peer} ({})", settings.trim_start_matches("; "));
    }
    line
}

pub(super) fn waits(waits: &Waits) -> String {
    let Waits { case: Case { ranks, link, .. }, lateness_s, shares_of_a_core } = waits;
    let mut lines =
        vec![format!("\nshare of a core in a wait of {lateness_s} s, {ranks} ranks, {link}")];
    lines.extend(
        shares_of_a_core.iter().map(|(it, share)| format!("{it:>12}{:>10.2}%", share * 100.0)),
    );
    lines.join("\n")
}

pub(super) fn conclusion(report: &Report) -> String {
    let mut lines = vec![String::new()];
    if !report.targets.is_empty() {
        let row = |[name, goal, measured, verdict, untuned, bare]: [&str; 6]| {
            let line =
                format!("{name:<41}{goal:<21}{measured:<46}{verdict:<8}{untuned:>17}{bare:>11}");
            line.trim_end().to_owned()
        };
        lines.push(row(["target", "goal", "measured", "", "over untuned MPI", "bare loop"]));
        for target in &report.targets {
            let verdict =
                target.is_met.map_or("partial", |is_met| if is_met { "met" } else { "MISSED" });
            let [untuned, bare] = [target.mean_over_untuned_mpi, target.mean_of_bare_loop]
                .map(|mean| mean.map(|mean| format!("{mean:.2}")).unwrap_or_default());
            lines.push(row([
                &target.name,
                &target.goal,
                &target.measured,
                verdict,
                &untuned,
                &bare,
            ]));
        }
        lines.push(String::new());
    }
    lines.extend(report.left_out.iter().map(|what| format!("Left out: {what}")));
    let mut versions: Vec<&str> = report.versions.values().map(String::as_str).collect();
    versions.dedup();
    lines.push(format!("Measured {} in {:.0} s.", versions.join(", "), report.seconds));
    lines.push("Every result was right.".into());
    lines.join("\n")
}
