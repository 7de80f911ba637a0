use std::collections::VecDeque;
use std::fmt;
use std::io::ErrorKind;
use std::net::IpAddr;
use std::time::Duration;

use burnring_core::{CommResult, Link};
use burnring_tcp::{Address, Channel, Miss, Purpose, dial_once};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::cannot_run;
use super::hosts::noted_hosts;
use super::protocol::{BEAT, Invitation, Message, SharedSettings, credentials, hear, say};
use crate::Resolved;
use crate::errors::startup;
use crate::rendezvous::Venue;
use crate::runtime::block_on;

/// How long a first attempt waits for an answer. The next may reach a rank that is not frozen.
const FIRST_ATTEMPT: Duration = Duration::from_millis(500);

/// Attempts grow to this, in case it is the network that is slow.
const LONGEST_ATTEMPT: Duration = Duration::from_secs(8);

const BETWEEN_ATTEMPTS: Duration = Duration::from_millis(50);

/// How long a join listener that was open must be gone for the job to count as ended.
const ENDED_AFTER: Duration = Duration::from_secs(3);

/// How long members may take from calling a newcomer to inviting it.
const INVITATION_TIMEOUT: Duration = Duration::from_secs(10);

/// A newcomer's request to join, from its invitation until the members have decided.
pub struct JoinRequest {
    /// Where to go, and as whom.
    pub invitation: Invitation,
    route: Option<IpAddr>,
    link: Mutex<Box<dyn Link>>,
}

impl JoinRequest {
    /// Asks at the master address until the connect timeout, and then waits to be invited for as
    /// long as the job lives. `was_here` says that this process has found the job before.
    pub fn await_invitation(settings: &Resolved, was_here: bool) -> CommResult<Self> {
        // The caller may be inside a runtime of its own, where another cannot run.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("burnring-dial".to_owned());
            let waiting = thread.spawn_scoped(scope, || {
                block_on(settings.unless_cancelled(request(settings, was_here)))
            });
            waiting.map_err(cannot_run)?.join().map_err(|_| cannot_run("it panicked"))?
        })
    }

    /// The address from which this process reached the job.
    pub fn route(&self) -> Option<IpAddr> {
        self.route
    }

    /// Whether this process was admitted, once that is known. It does not block.
    pub fn is_admitted(&self) -> Option<bool> {
        match self.link.lock().peek(1) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            heard => Some(heard.is_ok()),
        }
    }
}

impl fmt::Debug for JoinRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("JoinRequest").field(&self.invitation).finish()
    }
}

async fn request(settings: &Resolved, was_here: bool) -> CommResult<JoinRequest> {
    let Venue { host, ports, .. } = Venue::of_master(settings).await?;
    let master = Address { host, port: ports[0] };
    let failed = |cause| startup(format!("cannot join the job at {master}: {cause}"));
    let others = noted_hosts(settings).into_iter().map(|host| Address { host, port: master.port });
    let mut listeners: VecDeque<_> = others.collect();
    let mut has_run = was_here || !listeners.is_empty();
    listeners.retain(|listener| *listener != master);
    listeners.push_front(master.clone());
    loop {
        let mut stream = dial(settings, &mut listeners, has_run).await.map_err(failed)?;
        has_run = true;
        let arrived = Instant::now();
        match wait(&mut stream, settings).await {
            Some(Message::Invited(invitation)) if invitation.rank < invitation.world_size => {
                return Ok(JoinRequest {
                    invitation,
                    route: stream.local_ip(),
                    link: Mutex::new(stream.into_link().map_err(cannot_run)?),
                });
            }
            Some(Message::Refused(error)) => return Err(failed(error.to_string())),
            _ => sleep(BETWEEN_ATTEMPTS.saturating_sub(arrived.elapsed())).await,
        }
    }
}

/// Tries `listeners` in turn. If the job `has_run`, then finding none means that it has ended.
async fn dial(
    settings: &Resolved,
    listeners: &mut VecDeque<Address>,
    has_run: bool,
) -> Result<Channel, String> {
    let (me, timeout) = (credentials(settings), settings.connect_timeout);
    let (start, mut limit) = (Instant::now(), FIRST_ATTEMPT);
    let mut absent_since = start;
    loop {
        let (mut cause, mut any_silent) = (String::new(), false);
        for _ in 0..listeners.len() {
            let outcome = dial_once(&me, 0, &listeners[0], Purpose::Join, limit.min(timeout)).await;
            listeners.rotate_left(1);
            match outcome {
                Ok(stream) => return Ok(stream.into()),
                Err(Miss::Incompatible(why)) => return Err(why),
                Err(Miss::Absent(why)) => cause = why,
                Err(Miss::Silent(why)) => (cause, any_silent) = (why, true),
            }
        }
        if any_silent {
            (limit, absent_since) = (LONGEST_ATTEMPT.min(2 * limit), Instant::now());
        }
        if has_run && absent_since.elapsed() >= ENDED_AFTER.min(timeout) {
            return Err("it has ended, or has no rank left on that host".to_owned());
        }
        if start.elapsed() >= timeout && (any_silent || !has_run) {
            return Err(format!(
                "no rank answered within {timeout:?}: {cause}; check that the job is running, and \
                 that it was started with BURNRING_MIN_RANKS"
            ));
        }
        sleep(BETWEEN_ATTEMPTS).await;
    }
}

/// Returns the listener's last word, or `None` if it is time to try another rank.
async fn wait(stream: &mut Channel, settings: &Resolved) -> Option<Message> {
    say(stream, &Message::Request(SharedSettings::of(settings))).await?;
    loop {
        match hear(stream, 3 * BEAT).await? {
            Message::Stay => {}
            Message::Called => {
                say(stream, &Message::Present).await?;
                return hear(stream, INVITATION_TIMEOUT).await;
            }
            last => return Some(last),
        }
    }
}
