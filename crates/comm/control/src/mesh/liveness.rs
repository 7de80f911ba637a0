use std::time::{Duration, Instant};

use burnring_core::Rank;

/// Decides when to send heartbeats, and which peers have been silent for too long.
///
/// Silence is counted only while this rank is itself running. A rank that was stopped or starved
/// has not been listening, so on waking it holds that time against nobody.
pub struct Liveness {
    timeout: Duration,
    beat_interval: Duration,
    /// How long each rank has been silent, or `None` if it is not watched.
    silence: Vec<Option<Duration>>,
    last_tick: Instant,
    next_beat: Instant,
    /// When this rank last ran again after a long stop.
    woke: Option<Instant>,
}

/// What is due at one tick.
#[derive(Debug, PartialEq)]
pub struct Verdict {
    /// To every peer.
    pub send_heartbeat: bool,
    /// Each is reported once.
    pub silent: Vec<Rank>,
}

impl Liveness {
    /// `shortest` is the shortest timeout of any rank, which this rank's heartbeats must satisfy.
    pub fn new(
        watched: impl IntoIterator<Item = bool>,
        timeout: Duration,
        shortest: Duration,
        now: Instant,
    ) -> Self {
        let silence = watched.into_iter().map(|it| it.then_some(Duration::ZERO)).collect();
        let beat_interval = Self::beat_interval(shortest.min(timeout));
        Self { timeout, beat_interval, silence, last_tick: now, next_beat: now, woke: None }
    }

    /// How often a job sends heartbeats, whose most impatient rank has this `timeout`.
    pub(crate) fn beat_interval(timeout: Duration) -> Duration {
        (timeout / 10).max(Duration::from_millis(1))
    }

    /// How often to call [`tick`](Self::tick).
    pub fn tick_interval(&self) -> Duration {
        self.beat_interval.min(Duration::from_millis(250))
    }

    /// Notes that anything came from `rank`.
    pub fn heard(&mut self, rank: Rank) {
        self.silence[rank] = self.silence[rank].and(Some(Duration::ZERO));
    }

    /// Stops watching `rank`.
    pub fn forget(&mut self, rank: Rank) {
        self.silence[rank] = None;
    }

    /// Whether this rank was lately stopped for so long that a peer may have given up on it.
    pub fn was_stopped(&self, now: Instant) -> bool {
        self.has_gap(now) || self.woke.is_some_and(|woke| now - woke < self.timeout)
    }

    /// Half of the shortest timeout has passed with no tick.
    fn has_gap(&self, now: Instant) -> bool {
        now - self.last_tick >= 5 * self.beat_interval
    }

    /// Lets time pass.
    pub fn tick(&mut self, now: Instant) -> Verdict {
        if self.has_gap(now) {
            self.woke = Some(now);
        }
        let listened = now.duration_since(self.last_tick).min(2 * self.tick_interval());
        self.last_tick = now;
        let mut silent = Vec::new();
        for (rank, silence) in self.silence.iter_mut().enumerate() {
            // Checked before adding, since a peer may have been heard at the end of this interval.
            if silence.take_if(|silence| *silence >= self.timeout).is_some() {
                silent.push(rank);
            }
            *silence = silence.map(|silence| silence + listened);
        }
        let send_heartbeat = now >= self.next_beat;
        if send_heartbeat {
            self.next_beat = now + self.beat_interval;
        }
        Verdict { send_heartbeat, silent }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// Ticks for `span` with only rank 1 speaking. Returns who was found silent, and how far in.
    fn run(liveness: &mut Liveness, now: &mut Instant, span: Duration) -> Vec<(Rank, Duration)> {
        let (start, mut found) = (*now, Vec::new());
        while *now < start + span {
            *now += liveness.tick_interval();
            found.extend(liveness.tick(*now).silent.into_iter().map(|rank| (rank, *now - start)));
            liveness.heard(1);
        }
        found
    }

    #[test]
    fn a_silent_peer_is_named_once_and_just_after_the_timeout() {
        let mut now = Instant::now();
        let mut liveness = Liveness::new([false, true, true], TIMEOUT, TIMEOUT, now);
        let found = run(&mut liveness, &mut now, 3 * TIMEOUT);
        assert_eq!(found, [(2, TIMEOUT + Duration::from_millis(250))]);
    }

    #[test]
    fn a_rank_that_was_stopped_blames_nobody_on_waking() {
        let mut now = Instant::now();
        let mut liveness = Liveness::new([false, true, true], TIMEOUT, TIMEOUT, now);
        assert!(!liveness.was_stopped(now));
        now += 100 * TIMEOUT;
        assert!(liveness.was_stopped(now));
        assert_eq!(liveness.tick(now), Verdict { send_heartbeat: true, silent: vec![] });
        assert_eq!(run(&mut liveness, &mut now, TIMEOUT - Duration::from_secs(1)), []);
    }

    #[test]
    fn heartbeats_keep_up_with_the_most_impatient_rank() {
        let start = Instant::now();
        let mut liveness = Liveness::new([false, true], TIMEOUT, Duration::from_secs(1), start);
        let step = liveness.tick_interval();
        let second = (0..).map(|tick| step * tick).take_while(|time| time.as_secs() < 1);
        assert_eq!(second.filter(|time| liveness.tick(start + *time).send_heartbeat).count(), 10);
    }
}
