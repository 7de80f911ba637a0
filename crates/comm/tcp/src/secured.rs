use std::io;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::cipher::{Cipher, TAG};

/// A connection that has just passed its handshake. It becomes a [`Channel`](crate::Channel).
pub struct Secured {
    pub(crate) stream: TcpStream,
    pub(crate) cipher: Cipher,
}

impl Secured {
    pub(crate) async fn send_number(&mut self, number: u64) -> io::Result<()> {
        let mut sealed = [0; 8 + TAG];
        self.cipher.seal(&number.to_le_bytes(), &mut sealed)?;
        self.stream.write_all(&sealed).await
    }

    /// Reads no byte beyond the number.
    pub(crate) async fn receive_number(&mut self) -> io::Result<u64> {
        let (mut sealed, mut number) = ([0; 8 + TAG], [0; 8]);
        self.stream.read_exact(&mut sealed).await?;
        self.cipher.open(&sealed, &mut number)?;
        Ok(u64::from_le_bytes(number))
    }
}
