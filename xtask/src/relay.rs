//! A cable that is a program, for kernels with no `netem`.
//!
//! It carries Ethernet frames between two TAP devices, so TCP at the ends meets the delay itself, as
//! it would not through a proxy.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

pub(crate) type Tap = Arc<dyn Fn(&mut [u8]) + Send + Sync>;

/// TCP hands over up to 64 KiB at once, and headers come on top.
const LONGEST_FRAME: usize = 68 << 10;

/// Carries frames until it is dropped.
pub(crate) struct Relay {
    open: Option<io::PipeWriter>,
    threads: Vec<JoinHandle<()>>,
}

impl Relay {
    /// Frames from `host` pass `tap` and are held for `delay`. Those from `switch` go straight on.
    pub(crate) fn new(host: File, switch: File, delay: Duration, tap: Tap) -> Result<Self> {
        let (closed, open) = io::pipe()?;
        let (host, switch, closed) = (Arc::new(host), Arc::new(switch), Arc::new(closed));
        let (hold, held) = mpsc::channel::<(Instant, Vec<u8>)>();
        let (from, until) = (host.clone(), closed.clone());
        let take = thread::spawn(move || {
            each_frame(&from, &until, |frame| {
                tap(frame);
                let _ = hold.send((Instant::now() + delay, frame.to_vec()));
            });
        });
        // A device that is down refuses a frame, which is then lost as on any cable.
        let to = switch.clone();
        let deliver = thread::spawn(move || {
            for (due, frame) in held {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                let _ = (&*to).write(&frame);
            }
        });
        let back = thread::spawn(move || {
            each_frame(&switch, &closed, |frame| drop((&*host).write(frame)));
        });
        Ok(Self { open: Some(open), threads: vec![take, deliver, back] })
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.open = None;
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}

fn each_frame(mut device: &File, closed: &io::PipeReader, mut take: impl FnMut(&mut [u8])) {
    let mut frame = vec![0; LONGEST_FRAME];
    loop {
        let mut ready =
            [device.as_fd(), closed.as_fd()].map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        if poll(&mut ready, None).is_err() {
            continue;
        }
        if !ready[1].revents().is_empty() {
            return;
        }
        let Ok(len) = device.read(&mut frame) else { return };
        take(&mut frame[..len]);
    }
}

/// Makes the TAP device `name` in the network namespace of `process`. It lasts as long as the file.
pub(crate) fn device(process: u32, name: &str) -> Result<File> {
    let make = || {
        let namespace = File::open(format!("/proc/{process}/ns/net"))?;
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        let file = File::options().read(true).write(true).open("/dev/net/tun")?;
        attach(&file, name).map(|()| file)
    };
    // The thread stays in that namespace, so it must be one that ends.
    let made = thread::scope(|scope| scope.spawn(make).join().expect("it does not panic"));
    made.context("cannot make a TAP device, which needs root and /dev/net/tun")
}

/// With offloads, one frame holds many of TCP's segments, which spares most of the relay's work.
#[allow(unsafe_code)]
fn attach(file: &File, name: &str) -> io::Result<()> {
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as u16;
    request[..libc::IFNAMSIZ - 1][..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4);
    // SAFETY: the descriptor is open. The first request reads and writes one `ifreq`, which is the
    // length of `request`, and the second takes a plain number.
    let has_failed = unsafe {
        libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) != 0
            || libc::ioctl(file.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) != 0
    };
    if has_failed { Err(io::Error::last_os_error()) } else { Ok(()) }
}
