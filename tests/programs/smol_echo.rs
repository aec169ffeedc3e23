//! An ordinary smol program, most of whose system calls are inline: an echo server for TCP and UDP,
//! and a client that checks one.

use crate::scene::pattern;
use smol::future::zip;
use smol::io::{AsyncReadExt, AsyncWriteExt, copy};
use smol::net::{TcpListener, TcpStream, UdpSocket};
use std::io::Result;
use std::net::SocketAddr;
use std::time::Duration;

/// The first argument with which the tests start their own executable as this program.
pub(crate) const MARK: &str = "--as-smol-echo";

pub(crate) fn main(role: &str, address: SocketAddr) {
    smol::block_on(async {
        // The reactor's thread is asleep in its inline `epoll_wait` before the first socket.
        smol::Timer::after(Duration::from_millis(20)).await;
        match role {
            "server" => serve(address).await.unwrap(),
            _ => check(address).await.unwrap(),
        }
    });
}

async fn serve(address: SocketAddr) -> Result<()> {
    let (listener, datagrams) = (
        TcpListener::bind(address).await?,
        UdpSocket::bind(address).await?,
    );
    let echo_datagrams = smol::spawn(async move {
        let mut buffer = [0; 2000];
        while let Ok((length, sender)) = datagrams.recv_from(&mut buffer).await {
            datagrams.send_to(&buffer[..length], sender).await.unwrap();
        }
    });
    echo_datagrams.detach();
    println!("ready");
    loop {
        let (stream, _) = listener.accept().await?;
        smol::spawn(copy(stream.clone(), stream)).detach();
    }
}

/// Says when it has connected, and talks when it is told to.
async fn check(address: SocketAddr) -> Result<()> {
    let first = TcpStream::connect(address).await?;
    println!("ready");
    std::io::stdin().read_line(&mut String::new())?;
    for mut stream in [first, TcpStream::connect(address).await?] {
        let (sent, mut echoed, mut writer) = (pattern(1 << 20), vec![0; 1 << 20], stream.clone());
        let (written, read) = zip(writer.write_all(&sent), stream.read_exact(&mut echoed)).await;
        assert!(written.and(read).map(|()| echoed == sent)?);
    }
    Ok(())
}
