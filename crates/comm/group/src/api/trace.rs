//! Dumps of the flight recorder on request.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use burnring_core::{Bootstrap, CommError, CommResult, ErrorKind, Rank, RankList, warn};
use burnring_trace::Progress;

use crate::ProcessGroup;
use crate::hash::hash;
use crate::node::{Node, recording};

const LIMIT: Duration = Duration::from_secs(5);
const ANSWER_WITHIN: Duration = Duration::from_millis(500);
const PAUSE: Duration = Duration::from_millis(5);

impl ProcessGroup {
    /// Makes every living rank of the job dump its recent calls, whatever its own threads are doing.
    /// Returns the folder with this rank's dump, which `burnring trace` reads.
    ///
    /// It is no collective: any thread of one rank may call it, also on a group that has failed. It
    /// waits up to 5 s, and then warns of the ranks that have written nothing.
    ///
    /// [`Settings::trace_dir`](crate::Settings::trace_dir) says when else dumps are written, and
    /// `burnring_trace::dump` describes their format.
    ///
    /// # The report of `burnring trace`
    ///
    /// Ranks are numbered as in the whole job, except for roots and in the text of errors. The
    /// command exits with 0 if it could read any dump. With `--json` it prints these fields:
    ///
    /// | Field | Holds |
    /// |---|---|
    /// | `version`, `job`, `world_size` | `1`, and whose report it is |
    /// | `dumped`, `missing` | The ranks with and without a dump |
    /// | `failures` | Each group that failed: its `group`, `members` and `cause` |
    /// | `waits` | Which `ranks` waited for which `awaited` ones, in what `call`, and for how many `seconds` |
    /// | `awaited` | The `state` of each rank that was waited for, and was not waiting itself |
    /// | `circle` | The ranks of a likely deadlock. It is not certain, since a call may run in the background |
    /// | `mismatches` | For each call that differed, its `variants` |
    /// | `lateness` | For each `rank`, the latest first, its `seconds` and whether it `is_straggler` |
    /// | `notes` | What was passed over in reading the dumps |
    ///
    /// In each collective that finished, a rank is late by the time from the first rank's start to
    /// its own, which includes time in the queue and in fetching its tensor from a device. A
    /// straggler's total is at least 10 ms, 5% of the time, half of the latest rank's, and three
    /// times that of the least late. The clocks of two hosts are never compared. The timeline of
    /// `--perfetto` aligns hosts by the ends of the collectives that they share, and corrects no
    /// drift.
    ///
    /// Of a router, the dumps have the all-reduces between processes and the lost workers, but no
    /// commands or moves.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Storage`] if this rank is among them, and [`ErrorKind::InvalidSetting`] if it has
    /// no [`trace_dir`](crate::Settings::trace_dir).
    #[doc(alias = "flight_recorder")]
    pub fn dump_trace(&self) -> CommResult<PathBuf> {
        let node = self.node();
        let own = node.job.rank();
        let mut failures = request(node);
        let own_failure = failures.extract_if(.., |(rank, _)| *rank == own).next();
        for alike in failures.chunk_by(|a, b| a.1 == b.1) {
            let ranks: Vec<Rank> = alike.iter().map(|(rank, _)| *rank).collect();
            warn(format_args!("{} left no dump: {}", RankList(&ranks), alike[0].1));
        }
        match (own_failure, node.dump_writer.folder()) {
            (None, Some(folder)) => Ok(folder.to_owned()),
            (failure, folder) => {
                let why = failure.map(|(_, why)| why).unwrap_or_default();
                let message = format!("rank {own} left no dump: {why}");
                let kind = folder.map_or(ErrorKind::InvalidSetting, |_| ErrorKind::Storage);
                Err(CommError::new(kind, message))
            }
        }
    }

    /// Keeps this group's messages out of the record. A stream that is always listened to would
    /// look like a deadlock there, and push out the program's own calls.
    #[doc(hidden)]
    pub fn omit_messages_from_traces(&self) {
        self.member.track.omit_messages();
    }
}

/// Returns the living ranks that wrote no dump, each with the reason.
fn request(node: &Node) -> Vec<(Rank, String)> {
    let (own, start) = (node.job.rank(), Instant::now());
    let id = hash(&(own, std::time::SystemTime::UNIX_EPOCH.elapsed().ok()));
    let mut awaited: Vec<Rank> = (0..node.job.world_size()).collect();
    let mut failures = Vec::new();
    while !awaited.is_empty() && start.elapsed() < LIMIT {
        let own_progress = node.monitor.recorder.request(id);
        let answers = recording::ask(&node.job, &awaited, id, ANSWER_WITHIN);
        for (rank, answer) in std::mem::take(&mut awaited).into_iter().zip(answers) {
            match if rank == own { Some(own_progress.clone()) } else { answer } {
                Some(Progress::Written) => {}
                Some(Progress::Failed(why)) => failures.push((rank, why)),
                None if !node.monitor.departures_among(&[rank]).is_empty() => {}
                Some(Progress::Writing) | None => awaited.push(rank),
            }
        }
        std::thread::sleep(PAUSE);
    }
    let late = format!("none was written within {LIMIT:?}, so a process or a disk may be frozen");
    failures.extend(awaited.into_iter().map(|rank| (rank, late.clone())));
    failures
}
