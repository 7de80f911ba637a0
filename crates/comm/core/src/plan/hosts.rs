//! An all-reduce in two levels, for hosts that have several ranks.
//!
//! On each host one rank *holds* each part. It reduces the part within the host, takes it round a
//! ring of the hosts, and shares the result out. With `h` hosts a network card carries 2(h-1)/h of
//! the buffer, where a ring of all `n` ranks has it carry 2(n-1)/n.

use std::ops::Range;

use super::Block::Part;
use super::{Mode, Phase, PhaseBuilder, Topology};
use crate::Rank;

/// Ranks and parts are numbered by position, so each host has a range of both.
pub(super) fn all_reduce(topology: &Topology, rank: Rank) -> Phase {
    let (hosts, own) = (topology.hosts(), topology.position(rank));
    let host_of = |position: usize| hosts.partition_point(|host| host.end <= position);
    let holder = |host: &Range<usize>, part: usize| {
        host.start + (part - hosts[host_of(part)].start) % host.len()
    };
    let (here, home) = (host_of(own), &hosts[host_of(own)]);
    let mut held = vec![Vec::new(); home.len()];
    (0..topology.size()).for_each(|part| held[holder(home, part) - home.start].push(part));

    let mut phase = PhaseBuilder::default();
    let within_host = |phase: &mut PhaseBuilder, mode| {
        let index = own - home.start;
        for step in 1..home.len() {
            let (to, from) =
                ((index + step) % home.len(), (index + home.len() - step) % home.len());
            let (sent, taken) = if mode == Mode::Reduce { (to, index) } else { (index, from) };
            for &part in &held[sent] {
                phase.send(topology.rank_at(home.start + to), Part(part));
            }
            for &part in &held[taken] {
                phase.receive(topology.rank_at(home.start + from), Part(part), mode);
            }
        }
    };
    within_host(&mut phase, Mode::Reduce);

    let lap = hosts.len() - 1;
    let behind = |steps: usize| &hosts[(here + 2 * hosts.len() - steps) % hosts.len()];
    let own_parts = |host: &Range<usize>| host.clone().filter(|&part| holder(home, part) == own);
    for step in 0..2 * lap {
        let mode = if step < lap { Mode::Reduce } else { Mode::Copy };
        for part in own_parts(behind(step + 1)) {
            phase.send(topology.rank_at(holder(behind(lap), part)), Part(part));
        }
        for part in own_parts(behind(step + 2)) {
            phase.receive(topology.rank_at(holder(behind(1), part)), Part(part), mode);
        }
    }
    within_host(&mut phase, Mode::Copy);
    phase.finish()
}
