//! What the recorder adds to a call.

use std::hint::black_box;
use std::panic::Location;
use std::sync::Arc;
use std::time::Instant;

use burn_std::DType;
use burnring_core::ReduceOp;
use burnring_trace::dump::Message;
use burnring_trace::{Arguments, Flight, Tensor, Track};

const CALLS: u32 = 1_000_000;
const SAMPLES: usize = 21;

fn main() {
    let track = Track::new(Arc::default(), 0, [0, 1].into());
    let tensor = Some(Tensor(DType::F32, &[2], 8));
    time("collective", || {
        let flight = Flight::collective(&track, "all_reduce", Location::caller());
        let arguments = black_box(Arguments { tensor, op: Some(ReduceOp::Sum), root: None });
        flight.ticket().inspect(|ticket| track.begin(ticket, 1, arguments));
        flight.end(None);
    });
    time("message", || {
        let message = Message { to: Some(1), from: None, tag: Some(0) };
        Flight::message(&track, "send", Location::caller(), message, black_box(tensor)).end(None);
    });
}

fn time(name: &str, call: impl Fn()) {
    let mut samples = [(); SAMPLES].map(|()| {
        let start = Instant::now();
        (0..CALLS).for_each(|_| call());
        start.elapsed() / CALLS
    });
    samples.sort();
    let (median, least, most) = (samples[SAMPLES / 2], samples[0], samples[SAMPLES - 1]);
    println!("{name}: {median:?} a call ({least:?} to {most:?} over {SAMPLES} samples)");
}
