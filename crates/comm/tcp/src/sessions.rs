//! The sessions that are kept with one peer.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, mpsc};
use tokio::time::timeout;

use crate::secured::Secured;
use crate::session::{Progress, Session};

/// How long a caller may take to name the session that it resumes.
const NAMING_TIMEOUT: Duration = Duration::from_secs(10);

/// How far each connection between two ranks has got at one end. It lets the other end free what has
/// arrived, and notice what does not.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report(Vec<(u64, Progress)>);

#[derive(Default)]
pub(crate) struct Sessions {
    /// Each with the way to its keeper.
    all: Mutex<Vec<(Weak<Session>, mpsc::Sender<Secured>)>>,
    report_due: Arc<Notify>,
}

impl Sessions {
    /// Starts to keep `session`. Returns the peer's calls to resume it.
    pub(crate) fn add(&self, session: &Arc<Session>) -> mpsc::Receiver<Secured> {
        session.keep(Arc::clone(&self.report_due));
        let (sender, calls) = mpsc::channel(1);
        let mut all = self.all.lock();
        all.retain(|(_, keeper)| !keeper.is_closed());
        all.push((Arc::downgrade(session), sender));
        calls
    }

    /// Passes `call` to the keeper of the session that it names, or else hangs up.
    pub(crate) async fn hand_over(self: Arc<Self>, mut call: Secured) -> Option<()> {
        let id = timeout(NAMING_TIMEOUT, call.receive_number()).await.ok()?.ok()?;
        let is_named = |session: &Weak<Session>| session.upgrade().is_some_and(|it| it.id == id);
        let keeper = self.all.lock().iter().find(|(session, _)| is_named(session))?.1.clone();
        keeper.send(call).await.ok()
    }

    pub(crate) async fn next_report(&self, interval: Duration) -> Report {
        let _ = timeout(interval, self.report_due.notified()).await;
        Report(self.list().iter().filter_map(|it| Some((it.id, it.progress()?))).collect())
    }

    pub(crate) fn take_report(&self, Report(report): &Report) {
        for session in self.list() {
            if let Some((_, progress)) = report.iter().find(|(id, _)| *id == session.id) {
                session.take_progress(*progress);
            }
        }
    }

    pub(crate) fn release(&self) {
        self.list().iter().for_each(|session| session.release());
    }

    /// Waits until those that were dropped are no longer kept.
    pub(crate) async fn settle(&self) {
        for session in self.list() {
            session.until(|state| !state.is_dropped()).await;
        }
    }

    fn list(&self) -> Vec<Arc<Session>> {
        self.all.lock().iter().filter_map(|(session, _)| session.upgrade()).collect()
    }
}
