//! Streams that run their work as late as they may.

use std::any::Any;
use std::collections::VecDeque;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use burnring_core::{CardBuffer, CommResult, Event};
use parking_lot::{Condvar, Mutex};

use super::memory::GARBAGE;
use super::{Safeguard, SimulatedCard};

/// How long a backend's work lies idle if nobody waits for it. Other ranks may need it all the same.
const LAG: Duration = Duration::from_millis(50);

type Kernel = Box<dyn FnOnce() + Send>;

/// The framework's stream. It has no thread, and runs only as far as somebody waits for it.
#[derive(Default)]
pub(super) struct Compute(Mutex<(u64, VecDeque<Command>)>);

enum Command {
    Run(Kernel),
    Wait(Arc<dyn Event>),
}

/// A place in the queue of the framework's stream, and what it stands for.
struct ComputeEvent {
    stream: Arc<Compute>,
    place: u64,
    purpose: Safeguard,
}

impl Compute {
    pub(super) fn push(&self, kernel: impl FnOnce() + Send + 'static) {
        self.0.lock().1.push_back(Command::Run(Box::new(kernel)));
    }

    /// Its own events it has passed anyway.
    pub(super) fn wait_event(&self, event: Arc<dyn Event>) {
        if (&*event as &dyn Any).is::<StreamEvent>() {
            self.0.lock().1.push_back(Command::Wait(event));
        }
    }

    pub(super) fn record(self: &Arc<Self>, purpose: Safeguard) -> Arc<dyn Event> {
        Arc::new(ComputeEvent { stream: self.clone(), place: self.end(), purpose })
    }

    pub(super) fn synchronize(&self) {
        self.run_to(self.end());
    }

    fn end(&self) -> u64 {
        let (done, commands) = &*self.0.lock();
        done + commands.len() as u64
    }

    /// First lets all that it waits for happen, so that a kernel runs early only if an event asks for it.
    fn run_to(&self, place: u64) {
        let awaited: Vec<_> = {
            let (done, commands) = &*self.0.lock();
            let due = commands.iter().take(place.saturating_sub(*done) as usize);
            due.filter_map(
                |it| if let Command::Wait(event) = it { Some(event.clone()) } else { None },
            )
            .collect()
        };
        awaited.iter().for_each(|event| wait(&**event));
        let (done, commands) = &mut *self.0.lock();
        while *done < place {
            if let Some(Command::Run(kernel)) = commands.pop_front() {
                kernel();
            }
            *done += 1;
        }
    }
}

impl Event for ComputeEvent {
    fn is_reached(&self) -> CommResult<bool> {
        Ok(self.stream.0.lock().0 >= self.place)
    }
}

/// A stream on which a backend queues its work.
pub struct Stream {
    card: SimulatedCard,
    progress: Arc<Progress>,
    commands: mpsc::Sender<(Instant, Kernel)>,
}

#[derive(Default)]
struct Progress {
    counts: Mutex<Counts>,
    changed: Condvar,
}

#[derive(Default)]
struct Counts {
    queued: u64,
    /// How far somebody waits for it.
    needed: u64,
    done: u64,
    marks_passed: u64,
}

#[derive(Clone)]
struct StreamEvent {
    progress: Arc<Progress>,
    place: u64,
}

/// The end of the latest collective on a card.
#[derive(Default)]
pub(super) struct Order(Mutex<Option<StreamEvent>>);

impl Stream {
    /// Makes one on `card`.
    pub fn new(card: &SimulatedCard) -> Self {
        let ((commands, queue), progress) = (mpsc::channel(), Arc::<Progress>::default());
        let own = progress.clone();
        std::thread::spawn(move || own.work(queue));
        Self { card: card.clone(), progress, commands }
    }

    /// Makes its later work wait for `event`, which is of a simulated card.
    pub fn wait_event(&self, event: &dyn Event) {
        if let Some(event) = (event as &dyn Any).downcast_ref::<ComputeEvent>() {
            let (stream, place) = (event.stream.clone(), event.place);
            if !self.card.omits(event.purpose) {
                self.push(move || stream.run_to(place));
            }
        } else if !self.card.omits(Safeguard::GroupEvent) {
            let event = StreamEvent::of(event).clone();
            self.push(move || event.wait());
        }
    }

    /// Queues a collective, which makes the bytes of `outputs` of those of `inputs`. Like a kernel it
    /// has only their addresses. If it overtakes another stream's collective, at which real cards may
    /// deadlock, its outputs are garbage.
    pub fn launch(
        &self,
        [inputs, outputs]: [&[CardBuffer]; 2],
        collective: impl FnOnce(Vec<Vec<u8>>) -> Vec<Vec<u8>> + Send + 'static,
    ) {
        let addresses = |it: &CardBuffer| it.address()..it.address() + it.byte_len() as u64;
        let [inputs, outputs]: [Vec<Range<u64>>; 2] =
            [inputs, outputs].map(|it| it.iter().map(addresses).collect());
        let (memory, mut latest) = (self.card.0.memory.clone(), self.card.0.order.0.lock());
        let earlier = latest.take();
        *latest = Some(self.push(move || {
            let is_in_order = earlier.is_none_or(|earlier| earlier.is_done());
            let results = collective(
                inputs.into_iter().map(|it| memory.with(it, |bytes| bytes.to_vec())).collect(),
            );
            for (output, result) in outputs.into_iter().zip(results) {
                memory.with(output, |bytes| {
                    assert_eq!(result.len(), bytes.len(), "the length of a kernel's output");
                    if is_in_order { bytes.copy_from_slice(&result) } else { bytes.fill(GARBAGE) }
                });
            }
        }));
    }

    /// Marks the end of the work that it has now.
    pub fn record(&self) -> Arc<dyn Event> {
        let progress = self.progress.clone();
        Arc::new(self.push(move || progress.counts.lock().marks_passed += 1))
    }

    /// How many of those marks it has passed. Asking does not hurry it.
    pub fn finished(&self) -> u64 {
        self.progress.counts.lock().marks_passed
    }

    fn push(&self, kernel: impl FnOnce() + Send + 'static) -> StreamEvent {
        let mut counts = self.progress.counts.lock();
        counts.queued += 1;
        self.commands
            .send((Instant::now() + LAG, Box::new(kernel)))
            .expect("the stream's thread outlives it");
        StreamEvent { progress: self.progress.clone(), place: counts.queued }
    }
}

impl Progress {
    fn work(&self, queue: mpsc::Receiver<(Instant, Kernel)>) {
        for (due, kernel) in queue {
            self.changed.wait_while_until(&mut self.counts.lock(), |it| it.needed <= it.done, due);
            // The panic is printed, and the outputs stay garbage. Whoever waits must not hang.
            let _ = catch_unwind(AssertUnwindSafe(kernel));
            self.counts.lock().done += 1;
            self.changed.notify_all();
        }
    }
}

impl StreamEvent {
    fn of(event: &dyn Event) -> &Self {
        (event as &dyn Any).downcast_ref().expect("the event is not of a simulated card")
    }

    fn is_done(&self) -> bool {
        self.progress.counts.lock().done >= self.place
    }

    fn hurry(&self) {
        let mut counts = self.progress.counts.lock();
        counts.needed = counts.needed.max(self.place);
        self.progress.changed.notify_all();
    }

    fn wait(&self) {
        self.hurry();
        self.progress
            .changed
            .wait_while(&mut self.progress.counts.lock(), |it| it.done < self.place);
    }
}

impl Event for StreamEvent {
    fn is_reached(&self) -> CommResult<bool> {
        self.hurry();
        Ok(self.is_done())
    }
}

/// Waits on the host.
pub(super) fn wait(event: &dyn Event) {
    match (event as &dyn Any).downcast_ref::<ComputeEvent>() {
        Some(event) => event.stream.run_to(event.place),
        None => StreamEvent::of(event).wait(),
    }
}
