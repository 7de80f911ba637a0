//! What a process has once for each job: its connections, and what it knows of the other ranks.

mod bootstrap;
mod connect;
mod cores;
mod idle;
mod monitor;
mod neighbours;
mod pace;
pub(crate) mod recording;
mod sleep;
mod votes;

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use burnring_control::{Job, JoinListener, Observer, Resolved};
use burnring_core::wire::Links;
use burnring_core::{Backend, Bootstrap, CommError, CommResult, Rank, warn};
use burnring_trace::DumpWriter;
use parking_lot::Mutex;

pub(crate) use bootstrap::View;
pub(crate) use idle::Idler;
pub(crate) use monitor::{Health, Monitor, Notice, Question, brief, fail_stalled};
pub(crate) use pace::Pace;

use crate::libraries::{CardChoice, Opener};
use crate::logic::Failure;
use crate::registry;
use connect::Route;

/// The id of the group of all ranks.
pub(crate) const WHOLE_JOB: u64 = 0;

pub(crate) struct Node {
    /// Dropped first, so that a dump is written before the others hear that this rank has left.
    pub(crate) dump_writer: DumpWriter,
    /// Dropped before `job`, which then sees their last bytes out.
    pub(crate) links: Arc<Mutex<Links>>,
    pub(crate) job: Arc<Job>,
    pub(crate) monitor: Arc<Monitor>,
    pub(crate) settings: Resolved,
    pub(crate) open_backend: Option<Opener<dyn Backend>>,
    pub(crate) card_choice: Option<CardChoice>,
    /// Where the results go of calls that have no input.
    pub(crate) device: Mutex<Option<Arc<dyn Any + Send + Sync>>>,
    /// What the user has been told of this job's cards.
    told: Mutex<HashSet<String>>,
    /// By rank, with `None` for this one.
    pub(crate) routes: Vec<Option<Route>>,
    pub(crate) pace: Pace,
    pub(crate) local_rank: usize,
    /// Set if the job is elastic. A job that grows gets a new node, which takes the join listener over.
    pub(crate) join_listener: OnceLock<Arc<JoinListener>>,
}

impl Node {
    /// Meets the other ranks through `join`, and connects to each.
    pub(crate) fn start(
        settings: Resolved,
        join: impl FnOnce(&Resolved, Arc<dyn Observer>) -> CommResult<Job>,
    ) -> CommResult<Arc<Self>> {
        let open_backend = registry::backend(&settings.backend)?;
        let card_choice = registry::card_backend(&settings)?;
        let open_transport = registry::transport(&settings.transport)?;
        let monitor = Arc::new(Monitor::default());
        let job = Arc::new(join(&settings, monitor.clone())?);
        let (rank, world_size) = (job.rank(), job.world_size());
        tracing::info!(target: "burnring", rank, world_size, host = job.host_of(rank), "joined the job");
        let dump_writer = recording::start(monitor.recorder.clone(), &job, &settings);

        let local_rank = neighbours::local_rank(&*job, settings.local_rank)?;
        let pace = Pace::new(cores::each_rank_has_one(&*job)?);
        let (routes, links) =
            connect::connect(&job, local_rank, &settings.transport, open_transport)
                .map_err(|error| first_cause(&job, &monitor, error))?;
        let links = Arc::new(Mutex::new(Links::new(job.rank(), links)));
        monitor.meter(&links);
        Ok(Arc::new(Self {
            dump_writer,
            links,
            job,
            monitor,
            settings,
            open_backend,
            card_choice,
            device: Mutex::default(),
            told: Mutex::default(),
            routes,
            pace,
            local_rank,
            join_listener: OnceLock::new(),
        }))
    }

    /// Makes this the generation that newcomers join through `join_listener`.
    pub(crate) fn keep_open(&self, join_listener: Arc<JoinListener>) {
        self.join_listener.get_or_init(|| join_listener);
        self.job.note_hosts();
    }

    /// True only the first time for each `line`.
    pub(crate) fn is_news(&self, line: &str) -> bool {
        self.told.lock().insert(line.to_owned())
    }

    pub(crate) fn warn_once(&self, line: String) {
        if self.is_news(&line) {
            warn(line);
        }
    }

    /// What to add to the line which says that a library carries the job's bytes, if they leave a host.
    pub(crate) fn in_the_clear(&self) -> Option<&'static str> {
        let spans_hosts = self.neighbours().count() < self.job.world_size();
        spans_hosts.then_some(", in the clear: only burnring's own connections are encrypted")
    }

    /// The ranks of the job that run on this host.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = Rank> {
        neighbours::neighbours(&*self.job)
    }
}

/// A rank that cannot connect leaves, and would be blamed for no more than that. So it tells why, or
/// passes on what another has told it.
fn first_cause(job: &Job, monitor: &Monitor, error: CommError) -> CommError {
    let told = monitor.health(WHOLE_JOB).failure.lock().clone().map(|failure| failure.cause);
    let cause = told.clone().unwrap_or_else(|| {
        let message = format!("rank {} cannot start: {}", job.rank(), brief(&error));
        CommError::new(error.kind(), message).about([job.rank()])
    });
    let notice = Notice::Failed(WHOLE_JOB, Failure { from: 0, cause });
    if let Ok(notice) = postcard::to_stdvec(&notice) {
        job.notify(&(0..job.world_size()).collect::<Vec<_>>(), &notice);
    }
    told.unwrap_or(error)
}
