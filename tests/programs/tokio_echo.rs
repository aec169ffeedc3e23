//! An ordinary tokio program: an echo server for TCP and UDP, and a client that checks one.

use crate::scene::pattern;
use std::io::Result;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::{runtime, spawn, time::timeout};

/// The first argument with which the tests start their own executable as this program.
pub(crate) const MARK: &str = "--as-tokio-echo";
const CONNECTIONS: usize = 20;

pub(crate) fn main(role: &str, address: SocketAddr) {
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(3)
        .enable_all()
        .build()
        .unwrap();
    match role {
        "server" => runtime.block_on(serve(address)).unwrap(),
        _ => runtime.block_on(check(address)).unwrap(),
    }
}

async fn serve(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    spawn(echo_datagrams(UdpSocket::bind(address).await?));
    println!("ready");
    loop {
        let (mut reader, mut writer) = listener.accept().await?.0.into_split();
        spawn(async move { copy(&mut reader, &mut writer).await });
    }
}

async fn echo_datagrams(socket: UdpSocket) -> Result<()> {
    let mut buffer = [0; 2000];
    loop {
        let (length, sender) = socket.recv_from(&mut buffer).await?;
        socket.send_to(&buffer[..length], sender).await?;
    }
}

async fn check(address: SocketAddr) -> Result<()> {
    let streams: Vec<_> = (0..CONNECTIONS)
        .map(|index| spawn(check_stream(address, 1 + index * 50_000)))
        .collect();
    for stream in streams {
        stream.await??;
    }
    check_datagrams(address).await
}

async fn check_stream(address: SocketAddr, length: usize) -> Result<()> {
    let (mut reader, mut writer) = TcpStream::connect(address).await?.into_split();
    assert!(
        timeout(Duration::from_millis(10), reader.read_u8())
            .await
            .is_err()
    );
    // A connection that is half closed before its `accept` is not adopted.
    writer.write_u8(7).await?;
    assert_eq!(reader.read_u8().await?, 7);
    let sending = spawn(async move { writer.write_all(&pattern(length)).await });
    let mut echoed = Vec::new();
    reader.read_to_end(&mut echoed).await?;
    assert!(
        echoed == pattern(length),
        "{length} bytes came back changed"
    );
    sending.await?
}

async fn check_datagrams(address: SocketAddr) -> Result<()> {
    let socket = UdpSocket::bind(if address.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    })
    .await?;
    socket.connect(address).await?;
    let mut buffer = [0; 2000];
    for size in (1..1400).step_by(7) {
        socket.send(&pattern(size)).await?;
        let length = socket.recv(&mut buffer).await?;
        assert_eq!(buffer[..length], pattern(size));
    }
    Ok(())
}
