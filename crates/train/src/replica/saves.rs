use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};

use parking_lot::Mutex;

/// The saves that this rank makes in the background. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Saves(Arc<Mutex<Vec<Receiver<()>>>>);

/// A save lasts until this is dropped.
pub(crate) struct UnderWay {
    _alive: Sender<()>,
}

impl Saves {
    pub(crate) fn begin(&self) -> UnderWay {
        let ((sender, receiver), mut all) = (mpsc::channel(), self.0.lock());
        all.retain(|save| save.try_recv() == Err(mpsc::TryRecvError::Empty));
        all.push(receiver);
        UnderWay { _alive: sender }
    }

    /// Returns once each is committed or given up.
    pub(crate) fn wait(&self) {
        self.0.lock().drain(..).for_each(|save| _ = save.recv());
    }
}
