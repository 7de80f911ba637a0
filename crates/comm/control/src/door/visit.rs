use std::io::ErrorKind;
use std::time::Duration;

use burnring_core::CommResult;
use burnring_tcp::{Address, Miss, Purpose, dial_once};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use super::{BEAT, Invitation, Kit, Message, block_on, cannot_run, credentials, hear, say};
use crate::Resolved;
use crate::rendezvous::{Venue, startup};

/// How long a first knock waits for an answer. The next may reach a rank that is not frozen.
const FIRST_KNOCK: Duration = Duration::from_millis(500);

/// Knocks grow to this, in case it is the network that is slow.
const LONGEST_KNOCK: Duration = Duration::from_secs(8);

const BETWEEN_KNOCKS: Duration = Duration::from_millis(50);

/// How long a door that was open must be gone for the job to count as ended.
const ENDED_AFTER: Duration = Duration::from_secs(3);

/// How long members may take from calling a newcomer to inviting it.
const INVITATION_TIMEOUT: Duration = Duration::from_secs(10);

/// A newcomer's stay at the door, from its invitation until the members have decided.
#[derive(Debug)]
pub struct Visit {
    /// Where to go, and as whom.
    pub invitation: Invitation,
    stream: std::net::TcpStream,
}

impl Visit {
    /// Knocks at the master address until the connect timeout, and then waits to be invited for as
    /// long as the job lives. `was_here` says that this process has found the job before.
    pub fn await_invitation(settings: &Resolved, was_here: bool) -> CommResult<Self> {
        // The caller may be inside a runtime of its own, where another cannot run.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("burnring-knock".to_owned());
            let waiting = thread.spawn_scoped(scope, || block_on(visit(settings, was_here)));
            waiting.map_err(cannot_run)?.join().map_err(|_| cannot_run("it panicked"))?
        })
    }

    /// Whether this process was admitted, once that is known. It does not block.
    pub fn verdict(&self) -> Option<bool> {
        match self.stream.peek(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => None,
            heard => Some(matches!(heard, Ok(1))),
        }
    }
}

async fn visit(settings: &Resolved, mut was_here: bool) -> CommResult<Visit> {
    let Venue { host, ports, .. } = Venue::of_master(settings).await?;
    let address = Address { host, port: ports[0] };
    let failed = |cause| startup(format!("cannot join the job at {address}: {cause}"));
    loop {
        let mut stream = knock(settings, &address, was_here).await.map_err(failed)?;
        was_here = true;
        let arrived = Instant::now();
        match wait(&mut stream, settings).await {
            Some(Message::Invited(invitation)) if invitation.rank < invitation.world_size => {
                return Ok(Visit { invitation, stream: stream.into_std().map_err(cannot_run)? });
            }
            Some(Message::Refused(error)) => return Err(failed(error.to_string())),
            _ => sleep(BETWEEN_KNOCKS.saturating_sub(arrived.elapsed())).await,
        }
    }
}

async fn knock(settings: &Resolved, door: &Address, was_here: bool) -> Result<TcpStream, String> {
    let (me, timeout) = (credentials(settings), settings.connect_timeout);
    let (start, mut limit, mut absent_since) = (Instant::now(), FIRST_KNOCK, None);
    loop {
        let cause = match dial_once(&me, 0, door, Purpose::Join, limit.min(timeout)).await {
            Ok(stream) => return Ok(stream),
            Err(Miss::Incompatible(cause)) => return Err(cause),
            Err(Miss::Absent(_)) if was_here => {
                let since = absent_since.get_or_insert_with(Instant::now);
                if since.elapsed() >= ENDED_AFTER.min(timeout) {
                    return Err("it has ended, or has no rank left on that host".to_owned());
                }
                None
            }
            Err(Miss::Absent(cause)) => Some(cause),
            Err(Miss::Silent(cause)) => {
                (limit, absent_since) = (LONGEST_KNOCK.min(2 * limit), None);
                Some(cause)
            }
        };
        if let Some(cause) = cause.filter(|_| start.elapsed() >= timeout) {
            return Err(format!(
                "no rank answered within {timeout:?}: {cause}; check that the job is running, and \
                 that it was started with BURNRING_MIN_RANKS"
            ));
        }
        sleep(BETWEEN_KNOCKS).await;
    }
}

/// Returns the door's last word, or `None` if it is time to try another rank.
async fn wait(stream: &mut TcpStream, settings: &Resolved) -> Option<Message> {
    say(stream, &Message::Knock(Kit::of(settings))).await?;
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
