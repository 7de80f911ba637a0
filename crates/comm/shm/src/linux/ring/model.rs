//! Runs the protocol under loom, which tries the reorderings that Arm allows and x86 hides.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::sync::atomic::{self, AtomicU64};
use loom::thread::{spawn, yield_now};

use super::*;

/// Each packet is over an eighth of this queue, so the reader reports each.
const SMALL: Shape = Shape { slots: 2, capacity: 2 * LINE };
/// Here the reader puts off its report of one short packet.
const LARGE: Shape = Shape { slots: 16, capacity: 16 * LINE };

/// With `WEAK`, every access is relaxed and fences do nothing, which the checks must notice.
#[derive(Clone)]
struct Modelled<const WEAK: bool>(Arc<[Queue; 2]>, Shape);

struct Queue {
    words: HashMap<Word, AtomicU64>,
    bytes: UnsafeCell<Vec<u8>>,
    /// One for each line of `bytes`. Loom fails if two accesses to one are not ordered.
    guards: Vec<loom::cell::UnsafeCell<()>>,
}

// SAFETY: loom runs one thread at a time, and stops at the first access that races.
unsafe impl Sync for Queue {}

fn pair<const WEAK: bool>(shape: Shape) -> [Rings<Modelled<WEAK>>; 2] {
    let queue = |_| {
        let slots = (0..8 * shape.slots).map(|index| Word::Slot(index / 8, index % 8));
        let words = slots.chain([Word::Read, Word::RefusesLoans, Word::WriterSleeps]);
        Queue {
            words: words.map(|word| (word, AtomicU64::new(0))).collect(),
            bytes: UnsafeCell::new(vec![0; shape.capacity]),
            guards: (0..shape.capacity / LINE).map(|_| Default::default()).collect(),
        }
    };
    let memory = Modelled(Arc::new(std::array::from_fn(queue)), shape);
    [false, true].map(|first| Rings::new(memory.clone(), first))
}

impl<const WEAK: bool> Memory for Modelled<WEAK> {
    fn shape(&self) -> Shape {
        self.1
    }

    fn load(&self, queue: usize, word: Word, order: Ordering) -> u64 {
        self.0[queue].words[&word].load(if WEAK { Relaxed } else { order })
    }

    fn store(&self, queue: usize, word: Word, value: u64, order: Ordering) {
        self.0[queue].words[&word].store(value, if WEAK { Relaxed } else { order });
    }

    fn take(&self, queue: usize, word: Word) -> u64 {
        self.0[queue].words[&word].swap(0, Relaxed)
    }

    fn fence(order: Ordering) {
        if !WEAK {
            atomic::fence(order);
        }
    }

    unsafe fn bytes(&self, queue: usize, range: Range<usize>) -> &[u8] {
        let Queue { guards, bytes, .. } = &self.0[queue];
        range.clone().step_by(LINE).for_each(|at| guards[at / LINE].with(|_| ()));
        // SAFETY: the guards have just shown that no writer races with this.
        unsafe { &(&*bytes.get())[range] }
    }

    unsafe fn bytes_mut(&mut self, queue: usize, range: Range<usize>) -> &mut [u8] {
        let Queue { guards, bytes, .. } = &self.0[queue];
        range.clone().step_by(LINE).for_each(|at| guards[at / LINE].with_mut(|_| ()));
        // SAFETY: the guards have just shown that nothing races with this.
        unsafe { &mut (&mut *bytes.get())[range] }
    }
}

fn check(scenario: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(scenario);
}

fn await_packet(rings: &Rings<impl Memory>) -> Packet {
    loop {
        match rings.arrived().unwrap() {
            Some(packet) => return packet,
            None => yield_now(),
        }
    }
}

/// The third packet reuses the slot and the bytes of the first.
fn packets_go_round<const WEAK: bool>() {
    let [mut writer, mut reader] = pair::<WEAK>(SMALL);
    let writing = spawn(move || {
        for value in 1..=3 {
            while writer.room(LINE).unwrap().is_none() {
                yield_now();
            }
            writer.write_copy(&[value; HEAD_LEN], HEAD_LEN, &[value; LINE]);
        }
    });
    for value in 1..=3 {
        let packet = await_packet(&reader);
        assert_eq!(packet.head, [value; HEAD_LEN]);
        assert_eq!(reader.copied_tail(LINE), [value; LINE]);
        reader.release(packet.tail);
    }
    writing.join().unwrap();
}

fn a_reader_is_woken<const WEAK: bool>() {
    let [mut writer, reader] = pair::<WEAK>(SMALL);
    let writing = spawn(move || {
        writer.write_copy(&[0; HEAD_LEN], 1, &[]);
        writer.take_sleeper()
    });
    reader.announce_sleep();
    let seen = reader.arrived().unwrap().is_some();
    assert!(writing.join().unwrap() || seen, "it would sleep for ever");
}

fn a_writer_is_woken<const WEAK: bool>() {
    let [mut writer, mut reader] = pair::<WEAK>(SMALL);
    writer.write_copy(&[0; HEAD_LEN], 0, &[0; SMALL.capacity]);
    let reading =
        spawn(move || reader.release(await_packet(&reader).tail) && reader.take_sleeper());
    writer.announce_sleep();
    let seen = writer.room(1).unwrap().is_some();
    assert!(reading.join().unwrap() || seen, "it would sleep for ever");
}

fn a_writer_is_woken_by_a_report_that_was_put_off<const WEAK: bool>() {
    let [mut writer, mut reader] = pair::<WEAK>(LARGE);
    writer.write_copy(&[0; HEAD_LEN], 0, &[0; LINE]);
    writer.write_copy(&[0; HEAD_LEN], 0, &vec![0; LARGE.capacity - LINE]);
    let reading = spawn(move || {
        assert!(!reader.release(await_packet(&reader).tail));
        reader.release(await_packet(&reader).tail) && reader.take_sleeper()
    });
    writer.announce_sleep();
    let seen = writer.room(1).unwrap().is_some();
    assert!(reading.join().unwrap() || seen, "it would sleep for ever");
}

/// A loan takes next to nothing of the queue, and is reported at once all the same.
fn a_lender_is_woken<const WEAK: bool>() {
    let [mut lender, mut borrower] = pair::<WEAK>(LARGE);
    lender.write(&[0; HEAD_LEN], 0, Tail::Lent { buffer: 0, offset: 0, len: 8 });
    let reading =
        spawn(move || borrower.release(await_packet(&borrower).tail) && borrower.take_sleeper());
    lender.announce_sleep();
    let seen = lender.look_for_freed().unwrap();
    assert!(reading.join().unwrap() || seen, "it would sleep for ever");
}

/// The lender changes its buffer once the loan is returned or recalled, whichever it sees first.
fn a_loan_is_sound_or_known_not_to_be<const WEAK: bool>() {
    let [mut lender, mut borrower] = pair::<WEAK>(SMALL);
    let buffer = Arc::new(AtomicU64::new(0));
    let lent = buffer.clone();
    let lending = spawn(move || {
        lent.store(1, Relaxed);
        let loan = lender.write(&[0; HEAD_LEN], 0, Tail::Lent { buffer: 0, offset: 0, len: 8 });
        lender.look_for_freed().unwrap();
        lender.recall(loan);
        lent.store(2, Relaxed);
    });
    let packet = await_packet(&borrower);
    let value = buffer.load(Relaxed);
    assert!(borrower.was_recalled() || value == 1, "it read {value} and trusts it");
    borrower.release(packet.tail);
    lending.join().unwrap();
}

macro_rules! scenarios {
    ($($name:ident),*) => {$(
        mod $name {
            #[test]
            fn holds() {
                super::check(super::$name::<false>);
            }

            #[test]
            #[should_panic]
            fn needs_its_orderings() {
                super::check(super::$name::<true>);
            }
        }
    )*};
}

scenarios!(
    packets_go_round,
    a_reader_is_woken,
    a_writer_is_woken,
    a_writer_is_woken_by_a_report_that_was_put_off,
    a_lender_is_woken,
    a_loan_is_sound_or_known_not_to_be
);
