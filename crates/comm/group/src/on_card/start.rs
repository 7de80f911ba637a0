//! Opens a group's card backend on all its ranks, or on none.

use burnring_core::{
    Bootstrap, CardBackend, CardId, CommError, CommResult, ErrorKind, LinkCost, inform,
};

use crate::call::Operation;
use crate::card::{CardPath, Queue, Turn};
use crate::hash::hash;
use crate::native::Native;
use crate::node::brief;
use crate::scope::Scope;
use crate::waits::as_runtime;

impl CardPath {
    /// Gives `None` on all ranks if the host path has to stand in.
    pub(crate) fn open(
        &self,
        operation: &Operation,
        card: CardId,
        turn: &Turn,
    ) -> CommResult<Option<&Queue>> {
        if self.opened.get().is_some() {
            return Ok(self.queue());
        }
        let scope = operation.scope();
        // A library's start-up runs work of its own, which no event orders.
        turn.await_other_groups(scope)?;
        let own = self.open_here(scope, card);
        let errors = operation.exchange(&own.as_ref().err().cloned())?;
        let opened = match errors.into_iter().flatten().next().map_or(own, Err) {
            Ok(backend) => {
                let (api, library) = (card.api, backend.name());
                let caveat = scope.node.in_the_clear().unwrap_or_default();
                let line =
                    format!("tensors on {api} cards stay there, and go through {library}{caveat}");
                if scope.node.job.rank() == 0 && scope.node.is_news(&line) {
                    inform(line);
                }
                Ok(Queue::new(scope.clone(), card, backend).map_err(|error| scope.fail(error))?)
            }
            Err(error) if self.choice.is_required => return Err(scope.fail(error)),
            Err(error) => Err(error.to_string()),
        };
        self.opened.get_or_init(|| opened);
        self.takes(&scope.node, card);
        Ok(self.queue())
    }

    /// In a passing group, whose failure releases the other ranks and leaves `scope` usable.
    fn open_here(&self, scope: &Scope, card: CardId) -> CommResult<Box<dyn CardBackend>> {
        let Scope { members, rank, id, .. } = scope;
        let passing = scope.child(hash(&(id, "opening")), members.clone(), *rank);
        let native = Native::new(passing.clone(), LinkCost::SOCKET);
        let view = native.serving(scope.view("card backend"));
        as_runtime(|| (self.choice.open)(view, card)).map_err(|error| {
            let rank = scope.named_rank();
            let message = format!("rank {rank} cannot start on {card}: {}", brief(error));
            passing.fail(CommError::new(ErrorKind::Backend, message).about([rank]))
        })
    }
}
