//! The speeds that burnring aims at, and whether a run reached them.

use clap::ValueEnum;
use serde::Serialize;

use super::case::{Case, Collective, KIB, Link, MIB, size_name};
use super::contender::Contender;
use super::results::{Measurement, Waits};

const SIZES: [usize; 6] = [8, KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB];

struct Target {
    name: String,
    cases: Vec<Case>,
    goal: Goal,
}

enum Goal {
    Lead(Lead),
    /// The least share of the link's rate that carries payload.
    LinkRate(f64),
    /// The share of a core to stay under.
    Waiting(f64),
}

/// The geometric mean and the least of the fastest peer's time over burnring's.
struct Lead {
    mean: f64,
    least: Option<f64>,
}

#[derive(Default, Serialize)]
pub(super) struct Verdict {
    pub(super) name: String,
    pub(super) goal: String,
    pub(super) measured: String,
    /// Nothing unless every case ran, against every peer.
    pub(super) is_met: Option<bool>,
    pub(super) mean_over_untuned_mpi: Option<f64>,
    /// What a bare loop reaches in burnring's place.
    pub(super) mean_of_bare_loop: Option<f64>,
}

fn all() -> Vec<Target> {
    use Collective::*;
    let cases = |link, ranks, collective: Collective, sizes: &[usize]| -> Vec<Case> {
        let sizes = if collective.has_size() { sizes } else { &[0] };
        sizes.iter().map(|&bytes| Case { link, ranks, collective, bytes }).collect()
    };
    // Longer calls take seconds there, and each peer has many settings to try.
    let sizes =
        |link, ranks| if link == Link::Gigabit || ranks > 4 { &SIZES[..4] } else { &SIZES[..] };
    let lead = |link: Link, ranks, collective, mean, least| Target {
        name: format!("{collective}, {ranks} ranks, {link}"),
        cases: cases(link, ranks, collective, sizes(link, ranks)),
        goal: Goal::Lead(Lead { mean, least }),
    };
    let mut targets = vec![
        lead(Link::Shm, 2, AllReduce, 1.5, Some(0.95)),
        lead(Link::Tcp, 2, AllReduce, 1.3, Some(0.95)),
    ];
    let collectives = Collective::value_variants().iter().copied().filter(|it| *it != LatePeer);
    for (link, ranks) in [(Link::Shm, 2), (Link::Tcp, 2), (Link::Shm, 4), (Link::Tcp, 4)] {
        let others = collectives.clone().filter(|it| (*it, ranks) != (AllReduce, 2));
        let goal = |collective| if collective == Barrier { 0.9 } else { 1.1 };
        targets.extend(others.map(|it| lead(link, ranks, it, goal(it), None)));
    }
    for (link, ranks) in [(Link::Tcp, 8), (Link::Gigabit, 4)] {
        targets.extend(collectives.clone().map(|it| lead(link, ranks, it, 1.0, None)));
    }
    targets.push(Target {
        name: "all-reduce of 64 MiB, 2 ranks, 1 Gbit/s".into(),
        cases: cases(Link::Gigabit, 2, AllReduce, &[64 * MIB]),
        goal: Goal::LinkRate(0.92),
    });
    targets.extend([Link::Shm, Link::Tcp].map(|link| Target {
        name: format!("waiting for a late peer, {link}"),
        cases: cases(link, 2, LatePeer, &[]),
        goal: Goal::Waiting(0.02),
    }));
    targets
}

pub(super) fn cases() -> Vec<Case> {
    all().into_iter().flat_map(|target| target.cases).collect()
}

/// A verdict on each target of which anything was measured.
pub(super) fn judge(measurements: &[Measurement], waits: &[Waits]) -> Vec<Verdict> {
    let verdict = |Target { name, cases, goal }| {
        let found: Vec<_> = measurements.iter().filter(|it| cases.contains(&it.case)).collect();
        let verdict = match goal {
            Goal::Lead(lead) => lead.judge(&found, cases.len())?,
            Goal::LinkRate(least) => {
                // On two ranks each must send as many bytes as it has.
                let seconds = found.first()?.outcomes.get(&Contender::Burnring)?.time_us / 1e6;
                let rate = cases[0].bytes as f64 * 8.0 / seconds;
                let share = rate / Link::GIGABIT_BITS_PER_SECOND as f64;
                Verdict::of_share(
                    format!("{:.0}% of the rate", least * 100.0),
                    share,
                    share >= least,
                )
            }
            Goal::Waiting(limit) => {
                let waits = waits.iter().find(|waits| waits.case == cases[0])?;
                let share = *waits.shares_of_a_core.get(&Contender::Burnring)?;
                Verdict::of_share(
                    format!("under {:.0}% of a core", limit * 100.0),
                    share,
                    share < limit,
                )
            }
        };
        Some(Verdict { name, ..verdict })
    };
    all().into_iter().filter_map(verdict).collect()
}

impl Verdict {
    fn of_share(goal: String, share: f64, is_met: bool) -> Self {
        let measured = format!("{:.2}%", share * 100.0);
        Self { goal, measured, is_met: Some(is_met), ..Self::default() }
    }
}

impl Lead {
    fn judge(&self, found: &[&Measurement], needed: usize) -> Option<Verdict> {
        let lead = |it: &Measurement| it.lead(Contender::Burnring);
        let leads = found.iter().filter_map(|it| Some((lead(it)?, it.case.bytes)));
        let (least, bytes) = leads.min_by(|a, b| a.0.total_cmp(&b.0))?;
        let mean = geometric_mean(found, lead)?;
        let has_every_peer = |measurement: &&Measurement| {
            let mut peers = Contender::PEERS.iter().filter(|peer| peer.enters(&measurement.case));
            peers.all(|peer| measurement.outcomes.contains_key(peer))
        };
        let is_complete = found.len() == needed && found.iter().all(has_every_peer);
        let is_met = mean >= self.mean && self.least.is_none_or(|goal| least >= goal);

        let [low, high] = [0, 2].map(|index| {
            geometric_mean(found, |it| Some(it.lead_quartiles(Contender::Burnring)?[index]))
        });
        let mean = format!("{mean:.2} ({:.2}-{:.2})", low?, high?);
        let bare_loop = match found[0].case.link {
            Link::Shm => Contender::BareStaged,
            _ => Contender::BareTcp,
        };
        let least_goal = self.least.map(|least| format!(", least {least}")).unwrap_or_default();
        Some(Verdict {
            goal: format!("mean {}{least_goal}", self.mean),
            measured: match needed {
                1 => mean,
                _ => format!("mean {mean}, least {least:.2} at {}", size_name(bytes)),
            },
            is_met: is_complete.then_some(is_met),
            mean_over_untuned_mpi: geometric_mean(found, |it| {
                it.ratio(Contender::Burnring, Contender::UntunedMpi)
            }),
            mean_of_bare_loop: geometric_mean(found, |it| it.lead(bare_loop)),
            ..Verdict::default()
        })
    }
}

fn geometric_mean(
    all: &[&Measurement],
    ratio: impl Fn(&Measurement) -> Option<f64>,
) -> Option<f64> {
    let sum: Option<f64> = all.iter().map(|it| ratio(it).map(f64::ln)).sum();
    Some((sum? / all.len() as f64).exp())
}

#[cfg(test)]
mod tests {
    use super::super::results::Outcome;
    use super::*;

    /// The verdict on 2 ranks over TCP, where burnring takes 1 µs and the peers the times given.
    fn verdict(peers_at_each_size: &[&[f64]]) -> (String, Option<bool>) {
        let outcome = |&time_us: &f64| Outcome {
            time_us,
            rounds_us: vec![time_us],
            setup: String::new(),
            algorithm: String::new(),
        };
        let measurement = |(bytes, times): (usize, &&[f64])| {
            let case = Case { link: Link::Tcp, ranks: 2, collective: Collective::AllReduce, bytes };
            let peers = Contender::PEERS.into_iter().zip(times.iter().map(outcome));
            Measurement::new(case, peers.chain([(Contender::Burnring, outcome(&1.0))]).collect())
        };
        let all: Vec<_> = SIZES.into_iter().zip(peers_at_each_size).map(measurement).collect();
        let verdict = judge(&all, &[]).remove(0);
        (verdict.measured, verdict.is_met)
    }

    #[test]
    fn a_lead_is_over_the_fastest_peer_at_each_size() {
        let mut times: [&[f64]; 6] = [&[2.0, 9.0, 9.0, 9.0, 9.0, 9.0]; 6];
        assert_eq!(
            verdict(&times),
            ("mean 2.00 (2.00-2.00), least 2.00 at 8 B".into(), Some(true))
        );
        times[3] = &[9.0, 9.0, 0.5, 9.0, 9.0, 9.0];
        assert_eq!(
            verdict(&times),
            ("mean 1.59 (1.59-1.59), least 0.50 at 1 MiB".into(), Some(false))
        );
        assert_eq!(verdict(&[&[9.0, 9.0, 9.0, 9.0, 9.0, 1.2][..]; 6]).1, Some(false));
    }

    #[test]
    fn there_is_no_verdict_without_every_size_and_peer() {
        assert_eq!(verdict(&[&[2.0; 6][..]; 5]).1, None);
        assert_eq!(verdict(&[&[2.0; 5][..]; 6]).1, None);
    }
}
