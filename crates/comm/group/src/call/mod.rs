//! A user's collective call, checked against those of the other ranks.
//!
//! Usually the ranks agree, and all that travels of a call is its fingerprint, in the header of the
//! collective's own messages. If fingerprints differ, or a rank dissents because it has no sound
//! input, every rank learns that in the handshake. They then exchange their whole calls, and each
//! derives the same error from them. Nothing is left on the links, so the group stays usable.
//! If any of those calls was for a card, there is no error, and all ranks repeat theirs on the host.

mod blocks;
mod mismatch;
mod reducer;
mod signature;

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use burnring_core::{Backend, Call, CommError, CommResult, ErrorKind, Rank, WorldSize};
use burnring_trace::{Flight, Ticket, Track};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use blocks::{Counts, even_shares, split, split_mut};
pub(crate) use mismatch::Faults;
use mismatch::Report;
pub(crate) use reducer::Reducer;
pub(crate) use signature::{Offer, Signature};

use crate::Payload;
use crate::background::OwnedCallQueue;
use crate::card::CardPath;
use crate::native::Native;
use crate::node::brief;
use crate::payload::{Input, give, own_placement};
use crate::scope::Scope;
use crate::site::Site;

/// This rank's membership of one group.
pub(crate) struct Member {
    pub(crate) scope: Arc<Scope>,
    pub(crate) native: Native,
    pub(crate) backend: Arc<RwLock<Box<dyn Backend>>>,
    /// `None` unless every member has a card backend.
    pub(crate) card_path: Option<CardPath>,
    /// By sender and receiver, for messages that stay on cards.
    pub(crate) pairs: Mutex<HashMap<[Rank; 2], Arc<Pair>>>,
    pub(crate) track: Arc<Track>,
    pub(crate) calls: AtomicU64,
    /// Counts the receives from any rank.
    pub(crate) next_sender: AtomicUsize,
}

/// The group of one sender and one receiver, in which their messages stay on cards.
pub(crate) struct Pair {
    pub(crate) member: Arc<Member>,
    pub(crate) call_queue: Arc<OwnedCallQueue>,
    /// On the sender: how many offers it has made, and the open ones.
    pub(crate) offers: Mutex<(u64, HashMap<u64, Answered>)>,
}

/// Takes whether the receiver wants the tensor.
type Answered = Box<dyn FnOnce(&Pair, CommResult<bool>) + Send>;

/// One call, made of one or more rounds on the backend. Its maker holds the group's turn.
pub(crate) struct Operation<'a> {
    member: &'a Member,
    site: Site,
    number: u64,
    pub(crate) timeout: Option<Duration>,
    refusal: Cell<Option<String>>,
    explained: Cell<bool>,
    /// Taken by the first round, whose signature the recorder keeps.
    ticket: Cell<Option<&'a Ticket>>,
    /// For the recorder, since a caller that passed a `Handle` gets no `Err`.
    fault: Cell<Option<CommError>>,
}

/// The round that a rank owes the others after it has refused a call.
pub(crate) struct Refusal {
    site: Site,
    reason: String,
}

/// The fingerprint of the rounds in which the ranks exchange their calls.
const EXPLAINING: u64 = u64::MAX;

impl Member {
    /// Records and [runs](Self::run) a call that waits for no turn.
    pub(crate) fn call<T>(
        &self,
        site: Site,
        body: impl FnOnce(&mut Operation) -> CommResult<T>,
    ) -> (CommResult<T>, Option<Refusal>) {
        self.run(Flight::collective(&*self.track, site.name, site.location), site, body)
    }

    /// Runs one call. A refusal must be settled before the group's next.
    #[inline(always)]
    pub(crate) fn run<T>(
        &self,
        flight: Flight<impl Deref<Target = Track>>,
        site: Site,
        body: impl FnOnce(&mut Operation) -> CommResult<T>,
    ) -> (CommResult<T>, Option<Refusal>) {
        // A group runs one call at a time, which spares a locked instruction.
        let number = self.calls.load(Ordering::Relaxed) + 1;
        self.calls.store(number, Ordering::Relaxed);
        let mut operation = self.operation(site, number);
        operation.ticket.set(flight.ticket());
        let result = body(&mut operation).map_err(|error| match operation.explained.get() {
            true => error,
            false => error.context(format_args!("{} #{number} at {}", site.name, site.place())),
        });
        let (fault, refusal) = (operation.fault.into_inner(), operation.refusal.into_inner());
        flight.end(result.as_ref().err().or(fault.as_ref()));
        (result, refusal.map(|reason| Refusal { site, reason }))
    }

    /// Meets the call that the other ranks made in place of a refused one, so that they fail too and
    /// all stay in step.
    pub(crate) fn settle(&self, Refusal { site, reason }: Refusal) {
        let signature = Signature { offer: Offer::Refused(reason), ..Signature::default() };
        // The caller has had its error, and a failure of the group shows in the next call.
        let _ = self.operation(site, 0).attempt(&signature, |_, _| Ok(()));
    }

    /// Waits until the card has finished what this group has queued on it.
    #[inline]
    pub(crate) fn synchronize(&self) -> CommResult<()> {
        let Some(path) = &self.card_path else { return Ok(()) };
        let pairs: Vec<_> = self.pairs.lock().values().cloned().collect();
        pairs.iter().try_for_each(|pair| pair.member.synchronize())?;
        path.synchronize()
    }

    #[inline(always)]
    fn operation(&self, site: Site, number: u64) -> Operation<'_> {
        self.scope.node.monitor.waits.begin(site.into());
        let timeout = Some(self.scope.node.settings.timeout);
        Operation {
            member: self,
            site,
            number,
            timeout,
            refusal: Cell::new(None),
            explained: Cell::new(false),
            ticket: Cell::new(None),
            fault: Cell::new(None),
        }
    }
}

impl Operation<'_> {
    #[inline]
    pub(crate) fn rank(&self) -> Rank {
        self.member.scope.rank
    }

    #[inline]
    pub(crate) fn size(&self) -> WorldSize {
        self.member.scope.members.len()
    }

    pub(crate) fn site(&self) -> Site {
        self.site
    }

    pub(crate) fn member(&self) -> &Member {
        self.member
    }

    pub(crate) fn scope(&self) -> &Arc<Scope> {
        &self.member.scope
    }

    /// Makes a result, at the `placement` of the call's input if it had one.
    #[inline]
    pub(crate) fn give<T: Payload>(
        &self,
        output: Input,
        placement: &Option<T::Placement>,
    ) -> CommResult<T> {
        give(output, placement.clone().unwrap_or_else(|| own_placement::<T>(&self.scope().node)))
    }

    pub(crate) fn job_rank(&self) -> Rank {
        self.member.scope.members[self.rank()]
    }

    /// Passes on `result`, from a step that only this rank takes before a round. An error is returned
    /// to the caller at once, and told to the other ranks in that round.
    #[inline]
    pub(crate) fn vet<T>(&self, result: CommResult<T>) -> CommResult<T> {
        result.inspect_err(|error| self.refusal.set(Some(brief(error))))
    }

    #[inline]
    pub(crate) fn require(
        &self,
        holds: bool,
        complaint: impl FnOnce() -> String,
    ) -> CommResult<()> {
        if holds {
            Ok(())
        } else {
            self.vet(Err(CommError::new(ErrorKind::InvalidCall, complaint())))
        }
    }

    #[inline]
    pub(crate) fn require_root(&self, root: Rank) -> CommResult<()> {
        self.require(root < self.size(), || {
            format!("root {root} is not in this group of {}", self.size())
        })
    }

    /// Runs `body` if all ranks agree on `signature` and have sound inputs.
    #[inline(always)]
    pub(crate) fn round(
        &self,
        signature: &Signature,
        body: impl FnMut(&dyn Backend, &Call) -> CommResult<()>,
    ) -> CommResult<()> {
        match self.attempt(signature, body)? {
            None => Ok(()),
            Some(faults) => Err(faults.first.passed_on().into()),
        }
    }

    /// Like [`round`](Self::round), but returns the errored inputs of a call that is otherwise agreed.
    #[inline(always)]
    pub(crate) fn attempt(
        &self,
        signature: &Signature,
        mut body: impl FnMut(&dyn Backend, &Call) -> CommResult<()>,
    ) -> CommResult<Option<Faults>> {
        self.agree(signature, self.begin(signature), &mut body)
    }

    fn agree(
        &self,
        signature: &Signature,
        call: Call,
        body: &mut dyn FnMut(&dyn Backend, &Call) -> CommResult<()>,
    ) -> CommResult<Option<Faults>> {
        let Member { scope, native, backend, .. } = self.member;
        let backend = backend.read().unwrap_or_else(PoisonError::into_inner);
        loop {
            if signature.offer.is_unsound() {
                native.dissent(&call)?;
            } else {
                let checked = match backend.checks_calls() {
                    true => body(&**backend, &call),
                    false => {
                        native.barrier(&call).and_then(|()| self.blind(|| body(&**backend, &call)))
                    }
                };
                match checked {
                    Ok(()) => return Ok(None),
                    Err(error) if error.kind() == ErrorKind::Mismatch => {}
                    // The other ranks cannot know how far this one got.
                    Err(error) => return Err(scope.fail(error)),
                }
            }
            let reports = self.reports(signature)?;
            if !reports.iter().any(Report::is_on_card) {
                return self.judge(reports).map(Some);
            }
        }
    }

    /// Runs the one round of a call on a card, and returns whether all ranks made that call.
    pub(crate) fn card_round(
        &self,
        signature: &Signature,
        body: impl FnOnce(&dyn Backend, &Call) -> CommResult<()>,
    ) -> CommResult<bool> {
        match body(&self.member.native, &self.begin(signature)) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == ErrorKind::Mismatch => {
                self.reports(signature).map(|_| false)
            }
            Err(error) => Err(self.member.scope.fail(error)),
        }
    }

    /// Runs native rounds on which ranks that have agreed on the call cannot differ.
    pub(crate) fn further_round<T>(
        &self,
        body: impl FnOnce(&dyn Backend, &Call) -> CommResult<T>,
    ) -> CommResult<T> {
        let outcome = body(&self.member.native, &self.call(EXPLAINING));
        outcome.map_err(|error| self.member.scope.fail(error))
    }

    /// Gives every rank the short value of each, in further rounds.
    pub(crate) fn exchange<T: Serialize + DeserializeOwned>(&self, own: &T) -> CommResult<Vec<T>> {
        self.further_round(|native, call| {
            let own = postcard::to_stdvec(own).unwrap_or_default();
            mismatch::decode_all(&mismatch::exchange(native, call, &own)?)
        })
    }

    #[inline(always)]
    fn begin(&self, signature: &Signature) -> Call {
        if let Some(ticket) = self.ticket.take() {
            self.member.track.begin(ticket, self.number, signature.recorded());
        }
        self.call(signature.fingerprint(self.site.name))
    }

    /// Runs a call on a backend that does not watch the other ranks, and aborts it if one is lost.
    fn blind(&self, body: impl FnOnce() -> CommResult<()>) -> CommResult<()> {
        let Member { scope, native, backend, .. } = self.member;
        *scope.health.blind_call.lock() = Some((scope.members.clone(), backend.clone()));
        let result = scope.check_before(&scope.members).and_then(|()| body());
        *scope.health.blind_call.lock() = None;
        result.map_err(|error| {
            let failed = format!("the backend failed on rank {}: {}", scope.rank, brief(&error));
            scope.explain(CommError::new(ErrorKind::Backend, failed).about([scope.rank]))
        })?;
        native.barrier(&self.call(0))
    }

    #[cold]
    fn reports<'t>(&self, signature: &Signature<'t>) -> CommResult<Vec<Report<'t>>> {
        self.exchange(&Report::new(self.site, signature))
    }

    fn judge(&self, reports: Vec<Report>) -> CommResult<Faults> {
        let call = format_args!("{} #{}", self.site.name, self.number);
        mismatch::judge(call, reports)
            .inspect(|faults| self.fault.set(Some(faults.first.clone().into())))
            .inspect_err(|_| self.explained.set(true))
    }

    #[inline]
    pub(crate) fn call(&self, fingerprint: u64) -> Call {
        let mut call = Call::default();
        (call.fingerprint, call.timeout) = (fingerprint, self.timeout);
        call
    }
}
