//! The socket beside a link's memory. It wakes the peer, carries files, and tells when the peer has
//! gone.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

pub(super) struct Doorbell {
    socket: OwnedFd,
    /// Files that came before the packets that offer them, with `None` for one that was lost.
    files: VecDeque<Option<OwnedFd>>,
    pub(super) peer_gone: bool,
}

impl Doorbell {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self { socket, files: VecDeque::new(), peer_gone: false }
    }

    pub(super) fn raw_socket(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub(super) fn ring(&self) {
        // If the socket is full the peer will wake anyway, and if it has gone nobody need.
        let _ = net::send(&self.socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    }

    pub(super) fn send_file(&self, file: BorrowedFd) -> io::Result<()> {
        send_with_file(&self.socket, &[0], file)
    }

    /// Takes what has come, and returns whether there may be more.
    pub(super) fn silence(&mut self) -> bool {
        match receive_with_file(&self.socket, &mut [0; 256]) {
            Ok((1.., file)) => {
                self.files.extend(file);
                return true;
            }
            Err(Errno::AGAIN | Errno::INTR) => {}
            Ok((0, _)) | Err(_) => self.peer_gone = true,
        }
        false
    }

    /// The next file, which the peer has sent already.
    pub(super) fn take_file(&mut self) -> io::Result<OwnedFd> {
        while self.files.is_empty() && self.silence() {}
        let lost = || io::Error::other("its file did not arrive; is `ulimit -n` too low?");
        self.files.pop_front().flatten().ok_or_else(lost)
    }
}

pub(super) fn send_with_file(socket: &OwnedFd, bytes: &[u8], file: BorrowedFd) -> io::Result<()> {
    let files = [file];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)?;
    Ok(())
}

/// Returns how many bytes came, and whether a file was sent with them, and whether it arrived.
pub(super) fn receive_with_file(
    socket: &OwnedFd,
    into: &mut [u8],
) -> Result<(usize, Option<Option<OwnedFd>>), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let received = net::recvmsg(socket, &mut [IoSliceMut::new(into)], &mut control, flags)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let was_sent = file.is_some() || received.flags.contains(ReturnFlags::CTRUNC);
    Ok((received.bytes, was_sent.then_some(file)))
}
