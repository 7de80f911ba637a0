//! What a process has told the launcher in its notes.

use std::collections::BTreeSet;
use std::time::Duration;

use burnring_control::{Note, Notes};
use burnring_tcp::JobId;

/// A rank of one job, by the job's id and its number there.
pub(super) type Member = (JobId, usize);

/// One rank has given up on another, which is frozen or cut off from it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Silence {
    pub(super) member: Member,
    witness: Member,
}

/// All that one process has noted so far.
#[derive(Default)]
pub(super) struct Report {
    /// How long it may take to save after a signal, if it does.
    pub(super) grace: Option<Duration>,
    /// What it has been, oldest first.
    pub(super) memberships: Vec<Member>,
    silences: BTreeSet<Silence>,
    /// The ranks that its groups have gone on without.
    pub(super) dropped: BTreeSet<Member>,
    /// How many ranks its last `shrink` left, unless the job has grown since.
    pub(super) shrunk_to: Option<usize>,
    pub(super) is_unneeded: bool,
}

impl Report {
    pub(super) fn read(notes: &Notes) -> Self {
        let mut report = Self::default();
        for note in notes.read() {
            match note {
                Note::Grace(grace) => report.grace = report.grace.max(Some(grace)),
                Note::Unneeded => report.is_unneeded = true,
                Note::Joined(job, rank) => {
                    report.memberships.push((job, rank));
                    report.shrunk_to = None;
                }
                Note::Silent { job, rank, witness } => {
                    let (member, witness) = ((job, rank), (job, witness));
                    report.silences.insert(Silence { member, witness });
                }
                Note::Shrunk { job, dropped, size } => {
                    report.dropped.extend(dropped.into_iter().map(|rank| (job, rank)));
                    report.shrunk_to = Some(size);
                }
            }
        }
        report
    }

    pub(super) fn is_any_of(&self, members: &BTreeSet<Member>) -> bool {
        self.memberships.iter().any(|own| members.contains(own))
    }

    /// Leaves out what `dropped` ranks have found, since the others may have kept the other end.
    pub(super) fn silences(&self, dropped: &BTreeSet<Member>) -> impl Iterator<Item = Silence> {
        self.silences.iter().copied().filter(|silence| !dropped.contains(&silence.witness))
    }

    /// Whether this process is the silent one. If it gave up on the witness too, it was only cut off.
    pub(super) fn was_frozen_in(&self, Silence { member, witness }: Silence) -> bool {
        self.memberships.contains(&member)
            && !self.silences.contains(&Silence { member: witness, witness: member })
    }
}
