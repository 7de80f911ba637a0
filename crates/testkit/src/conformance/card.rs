//! Every collective and message on tensors that must stay on their cards.

use burn_std::{DType, TensorData};
use burnring_core::{Counters, ErrorKind, Rank, ReduceOp};
use burnring_group::{Payload, ProcessGroup};
use burnring_ir::{Handle, TensorError};

use super::pattern::{Pattern, factor_of};

/// Checks that every collective and long message gives the right values, that none moves a byte through the
/// host or waits for the card, and that a collective takes one native round. All ranks of `group`,
/// which has at most 11 and a card backend, call this with the same `dtypes`, each on a card of its own.
///
/// `upload` makes a flat tensor on this rank's card, and `download` reads one. That card becomes the
/// rank's [own device](ProcessGroup::set_device).
///
/// The backend must have the sum of each dtype, and the mean of each float. Aborts are not checked.
pub fn check_card<T>(
    group: &ProcessGroup,
    dtypes: &[DType],
    upload: impl Fn(TensorData) -> T,
    download: impl Fn(T) -> TensorData,
) where
    T: Payload<Placement: Sync> + Clone,
{
    assert!(!dtypes.is_empty(), "with no dtype, nothing is checked");
    for (index, &dtype) in dtypes.iter().enumerate() {
        let fixture =
            Fixture { pattern: Pattern::new(group, dtype), upload: &upload, download: &download };
        if index == 0 {
            fixture.start();
        }
        for len in [1001, 1, 0] {
            fixture.reductions(len);
            fixture.moves(len);
        }
        if index == 0 {
            fixture.calls_in_flight();
            fixture.two_groups();
            fixture.messages();
            fixture.disagreement();
        }
    }
}

struct Fixture<'a, T> {
    pattern: Pattern<'a>,
    upload: &'a dyn Fn(TensorData) -> T,
    download: &'a dyn Fn(T) -> TensorData,
}

impl<T: Payload<Placement: Sync> + Clone> Fixture<'_, T> {
    fn own(&self, start: usize, len: usize) -> T {
        (self.upload)(self.pattern.data(start, len, self.pattern.own()))
    }

    #[track_caller]
    fn expect(&self, tensor: T, start: usize, len: usize, factor: usize) {
        self.pattern.expect(&(self.download)(tensor), start, len, factor);
    }

    fn place(&self) -> (&ProcessGroup, Rank, usize) {
        (self.pattern.group, self.pattern.group.rank(), self.pattern.group.world_size())
    }

    /// The first call opens the backend, which takes rounds of its own.
    fn start(&self) {
        let (group, own) = (self.pattern.group, self.own(0, 5));
        group.set_device(own.placement().expect("the tensors are on no device"));
        self.expect(group.all_reduce(own, ReduceOp::Sum).unwrap(), 0, 5, self.pattern.sum());
        assert!(group.card_backend().is_some(), "the group has no card backend");
    }

    fn reductions(&self, len: usize) {
        let ((group, rank, size), sum) = (self.place(), self.pattern.sum());
        let mean = self.pattern.dtype.is_float().then_some((ReduceOp::Mean, size));
        for (op, factor) in [(ReduceOp::Sum, sum)].into_iter().chain(mean) {
            let (own, kept) = (self.own(0, len), self.own(0, len));
            self.expect(one_round(|| group.all_reduce(own, op).unwrap()), 0, len, factor);
            self.expect(one_round(|| group.all_reduce(kept.clone(), op).unwrap()), 0, len, factor);
            self.expect(kept, 0, len, self.pattern.own());

            let own = self.own(0, len);
            let reduced = one_round(|| group.reduce(own, op, size - 1).unwrap());
            assert_eq!(reduced.is_some(), rank == size - 1);
            reduced.into_iter().for_each(|reduced| self.expect(reduced, 0, len, factor));

            for extra in [0, 1] {
                let own = self.own(0, size * len + extra);
                let (start, len) =
                    if rank == 0 { (0, len + extra) } else { (rank * len + extra, len) };
                self.expect(
                    one_round(|| group.reduce_scatter(own, op).unwrap()),
                    start,
                    len,
                    factor,
                );
            }
        }
    }

    fn moves(&self, len: usize) {
        let (group, rank, size) = self.place();
        let (own, root) = (self.own(0, len), size - 1);
        self.expect(one_round(|| group.broadcast(own, root).unwrap()), 0, len, factor_of(root));

        for step in [0, 3] {
            let expect_all = |parts: Vec<T>| {
                assert_eq!(parts.len(), size);
                for (peer, part) in parts.into_iter().enumerate() {
                    self.expect(part, 0, len + step * peer, factor_of(peer));
                }
            };
            let (own, again) = (self.own(0, len + step * rank), self.own(0, len + step * rank));
            expect_all(one_round(|| group.all_gather(own).unwrap()));
            let gathered = one_round(|| group.gather(again, root).unwrap());
            assert_eq!(gathered.is_some(), rank == root);
            gathered.into_iter().for_each(expect_all);
        }

        let parts = (rank == root).then(|| (0..size).map(|to| self.own(to, len * to)).collect());
        self.expect(
            one_round(|| group.scatter(parts, root).unwrap()),
            rank,
            len * rank,
            factor_of(root),
        );

        let len_of = |from: Rank, to: Rank| len * ((from + 2 * to) % 3);
        let parts = (0..size).map(|to| self.own(to, len_of(rank, to))).collect();
        for (peer, part) in one_round(|| group.all_to_all(parts).unwrap()).into_iter().enumerate() {
            self.expect(part, rank, len_of(peer, rank), factor_of(peer));
        }
    }

    /// Results are taken out of order, one never, and one feeds the next call before it is computed.
    fn calls_in_flight(&self) {
        let ((group, _, size), lens) = (self.place(), [70, 100_000, 9, 64]);
        let inputs = lens.map(|len| self.own(0, len));
        let (unheeded, first) = (self.own(0, 33), self.own(0, 12));
        let (sums, twice) = on_card(|| {
            drop(group.all_gather_async(unheeded));
            let pending = inputs.map(|own| group.all_reduce_async(own, ReduceOp::Sum));
            let sums: Vec<T> = pending.into_iter().rev().map(|it| it.wait().unwrap()).collect();
            (sums, group.all_reduce(group.broadcast(first, 0).unwrap(), ReduceOp::Sum).unwrap())
        });
        self.expect(twice, 0, 12, size);
        for (sum, len) in sums.into_iter().rev().zip(lens) {
            self.expect(sum, 0, len, self.pattern.sum());
        }
    }

    /// The ranks make the calls of two groups in different orders.
    fn two_groups(&self) {
        let (group, rank, _) = self.place();
        let (other, sum) = (group.duplicate().unwrap(), self.pattern.sum());
        self.expect(other.all_reduce(self.own(0, 1), ReduceOp::Sum).unwrap(), 0, 1, sum);
        for round in 0..10 {
            let (a, b) = (self.own(round, 40), self.own(round, 50));
            let (a, b) = on_card(|| match (round % 2, rank) {
                (0, _) | (_, 0) => {
                    let a = group.all_reduce_async(a, ReduceOp::Sum);
                    // On rank 0 the first call then has the card's turn, while the others are in the second.
                    a.wait_for(std::time::Duration::from_millis(5));
                    (a, other.all_reduce(b, ReduceOp::Sum).unwrap())
                }
                _ => {
                    let b = other.all_reduce(b, ReduceOp::Sum).unwrap();
                    (group.all_reduce_async(a, ReduceOp::Sum), b)
                }
            });
            self.expect(b, round, 50, sum);
            self.expect(a.wait().unwrap(), round, 40, sum);
        }
    }

    /// All send before they receive, and receive in another order than was sent.
    fn messages(&self) {
        let (group, rank, size) = self.place();
        let (next, previous, lens) =
            ((rank + 1) % size, (rank + size - 1) % size, [70_000, 70_001, 100_000, 70_002]);
        if size == 1 {
            return;
        }
        let tensors = lens.map(|len| self.own(0, len));
        let card = tensors[0].placement().expect("the tensors are on no device");
        let arrived = on_card(|| {
            let send = |(tensor, tag)| group.send_to_async(tensor, next, tag);
            let sent: Vec<_> = tensors.into_iter().zip([0, 1, 2, 2]).map(send).collect();
            let second = group.recv_from_async::<T>(previous, 1);
            let [third, fourth] =
                [(); 2].map(|()| group.recv_from_on::<T>(previous, 2, &card).unwrap());
            let (from, first) = group.recv_from_any::<T>(0).unwrap();
            assert_eq!(from, previous);
            sent.into_iter().for_each(|sent| sent.wait().unwrap());
            [first, second.wait().unwrap(), third, fourth]
        });
        for (tensor, len) in arrived.into_iter().zip(lens) {
            self.expect(tensor, 0, len, factor_of(previous));
        }

        // Short ones cross the host, and so wait for no receiver.
        for len in [7, 0] {
            group.send_to(self.own(0, len), next, 0).unwrap();
            self.expect(group.recv_from(previous, 0).unwrap(), 0, len, factor_of(previous));
        }

        // A receiver may want none of it, or want it on the host.
        let sent = [0, 1].map(|start| group.send_to_async(self.own(start, lens[0]), next, 3));
        group.discard_from(previous, 3).unwrap();
        self.pattern.expect(
            &group.recv_from(previous, 3).unwrap(),
            1,
            lens[0],
            factor_of(previous),
        );
        sent.into_iter().for_each(|sent| sent.wait().unwrap());
    }

    /// These take the host path, and leave the group usable.
    fn disagreement(&self) {
        let ((group, rank, size), sum) = (self.place(), self.pattern.sum());
        if size > 1 {
            let error = group.all_reduce(self.own(0, 5 + usize::from(rank == 0)), ReduceOp::Sum);
            assert_eq!(error.map(drop).unwrap_err().kind(), ErrorKind::Mismatch);
        }
        let input = match rank {
            0 => Handle::Errored(TensorError::new("never computed")),
            _ => Handle::Existing(self.own(0, 5)),
        };
        let output = group.all_reduce(input, ReduceOp::Sum).unwrap();
        assert_eq!(output.error().map(TensorError::root_cause), Some("never computed"));

        // The ranks on the host have begun to add when they hear of the one on its card.
        if rank == size - 1 {
            self.expect(group.all_reduce(self.own(0, 9), ReduceOp::Sum).unwrap(), 0, 9, sum);
        } else {
            let own = self.pattern.data(0, 9, self.pattern.own());
            self.pattern.expect(&group.all_reduce(own, ReduceOp::Sum).unwrap(), 0, 9, sum);
        }
        let own = self.own(0, 5);
        self.expect(one_round(|| group.all_reduce(own, ReduceOp::Sum).unwrap()), 0, 5, sum);
    }
}

#[track_caller]
fn on_card<R>(calls: impl FnOnce() -> R) -> R {
    let (result, counted) = Counters::during(calls);
    let Counters { host_bytes, blocking_reads, .. } = counted;
    assert!(
        (host_bytes, blocking_reads) == (0, 0),
        "the host was involved, as it is in a sum or mean that the backend declines: {counted:?}"
    );
    result
}

#[track_caller]
fn one_round<R>(call: impl FnOnce() -> R) -> R {
    let (result, counted) = Counters::during(|| on_card(call));
    assert_eq!(counted.rounds, 1, "a collective on a card takes one native round");
    result
}
