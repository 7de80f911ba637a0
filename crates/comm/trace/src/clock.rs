//! Time for the recorder, which reads it two or three times in every call.

use std::time::Instant;

/// Counts the processor's cycles where the kernel does too, which costs less than asking the kernel.
/// Their rate is worked out only for a dump.
pub(crate) struct Clock {
    started: Instant,
    first_cycle: Option<u64>,
}

/// A reading of a [`Clock`].
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(u64);

impl Clock {
    pub(crate) fn start() -> Self {
        // The kernel has then checked that the counter is steady, and the same on all cores.
        let source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
        let steady = std::fs::read(source).is_ok_and(|name| name == b"tsc\n");
        Self { started: Instant::now(), first_cycle: steady.then(cycles).flatten() }
    }

    #[inline]
    pub(crate) fn now(&self) -> Tick {
        let counted = self.first_cycle.and_then(|first| Some(cycles()?.saturating_sub(first)));
        Tick(counted.unwrap_or_else(|| self.started.elapsed().as_nanos() as u64))
    }

    /// Returns what turns a reading into nanoseconds since the start.
    pub(crate) fn scale(&self) -> impl Fn(Tick) -> u64 + use<> {
        let rate = self.started.elapsed().as_nanos() as f64 / self.now().0.max(1) as f64;
        let rate = if self.first_cycle.is_some() { rate } else { 1.0 };
        move |tick| (tick.0 as f64 * rate) as u64
    }
}

#[inline]
#[allow(unsafe_code)]
fn cycles() -> Option<u64> {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    #[cfg(target_arch = "x86_64")]
    return Some(unsafe { std::arch::x86_64::_rdtsc() });
    #[cfg(not(target_arch = "x86_64"))]
    return None;
}
