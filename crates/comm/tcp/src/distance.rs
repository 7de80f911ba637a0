//! Whether another host is so far away that a link to it needs many bytes on their way.

use std::net::TcpStream;
use std::time::Duration;

/// No round trip within a data centre takes this long.
const DISTANT: Duration = Duration::from_millis(1);

/// In doubt a host is distant, which costs only memory and some speed on the fastest networks.
pub(crate) fn is_distant(stream: &TcpStream) -> bool {
    // Behind a tunnel's end on this host, the kernel sees only the way to that end.
    stream.peer_addr().is_ok_and(|peer| peer.ip().to_canonical().is_loopback())
        || shortest_round_trip(stream).is_none_or(|time| time >= DISTANT)
}

/// Timing the handshake would measure how busy the two hosts are.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn shortest_round_trip(stream: &TcpStream) -> Option<Duration> {
    use std::os::fd::AsRawFd;
    // `struct tcp_info` up to `tcpi_min_rtt`, which not every C library declares.
    let mut info = [0_u32; 38];
    let mut len = size_of_val(&info) as libc::socklen_t;
    let (socket, place) = (stream.as_raw_fd(), info.as_mut_ptr().cast());
    // SAFETY: the descriptor is open, and the kernel writes at most `len` bytes to `info`.
    let status =
        unsafe { libc::getsockopt(socket, libc::IPPROTO_TCP, libc::TCP_INFO, place, &raw mut len) };
    (status == 0 && len as usize == size_of_val(&info))
        .then(|| Duration::from_micros(info[37].into()))
}

#[cfg(not(target_os = "linux"))]
fn shortest_round_trip(_: &TcpStream) -> Option<Duration> {
    None
}
