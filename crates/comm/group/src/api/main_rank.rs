//! Work that one rank does for all, such as a download, an evaluation or saving.

use burnring_core::CommResult;

use crate::ProcessGroup;

impl ProcessGroup {
    /// Runs `work` on rank 0, where the result is `Some`. The others wait for as long as that rank
    /// lives, whatever the timeout.
    #[track_caller]
    pub fn on_main<R>(&self, work: impl FnOnce() -> R) -> CommResult<Option<R>> {
        self.only_if(self.rank() == 0, "on_main", work)
    }

    /// Like [`on_main`](Self::on_main), on the group's first rank of each host.
    #[track_caller]
    pub fn on_local_main<R>(&self, work: impl FnOnce() -> R) -> CommResult<Option<R>> {
        self.only_if(self.is_local_main(), "on_local_main", work)
    }

    /// Runs `work` on rank 0, and when it is done there on the others, which may then find it in a
    /// cache. They wait for as long as that rank lives, whatever the timeout.
    #[track_caller]
    pub fn main_first<R>(&self, work: impl FnOnce() -> R) -> CommResult<R> {
        self.first_if(self.rank() == 0, "main_first", work)
    }

    /// Like [`main_first`](Self::main_first), with the group's first rank of each host going first.
    #[track_caller]
    pub fn local_main_first<R>(&self, work: impl FnOnce() -> R) -> CommResult<R> {
        self.first_if(self.is_local_main(), "local_main_first", work)
    }

    /// A barrier in which a rank that `stands_by` waits for as long as the others live, whatever the timeout.
    #[track_caller]
    #[doc(hidden)]
    pub fn roll_call(&self, stands_by: bool) -> CommResult<()> {
        if stands_by {
            self.await_all("roll_call")
        } else {
            self.call("roll_call", super::moves::barrier)
        }
    }

    fn is_local_main(&self) -> bool {
        (0..self.rank()).all(|rank| self.host_of(rank) != self.host_of(self.rank()))
    }

    #[track_caller]
    fn first_if<R>(
        &self,
        leads: bool,
        name: &'static str,
        work: impl FnOnce() -> R,
    ) -> CommResult<R> {
        // With all ranks known to be here, the wait below is only ever for the work.
        self.call(name, super::moves::barrier)?;
        if leads {
            let result = work();
            self.await_all(name).map(|()| result)
        } else {
            self.await_all(name).map(|()| work())
        }
    }

    #[track_caller]
    fn only_if<R>(
        &self,
        leads: bool,
        name: &'static str,
        work: impl FnOnce() -> R,
    ) -> CommResult<Option<R>> {
        self.first_if(leads, name, || leads.then(work))
    }

    #[track_caller]
    fn await_all(&self, name: &'static str) -> CommResult<()> {
        self.call(name, |operation| {
            operation.timeout = None;
            super::moves::barrier(operation)
        })
    }
}
