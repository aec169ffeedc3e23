//! TCP and UDP with a kernel peer, as server and as client.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use sidewire_tests::{Program, Protocol, TIME_LIMIT};

use crate::rig::{FAR, NEAR, Rig, on, socat};

const BULK: usize = 2 << 20;
/// Each way, at the largest segment that MTU 1500 allows.
const BULK_FRAMES: u64 = BULK as u64 / 1460;

/// Words that each differ, so that no misplaced segment can pass.
fn bulk() -> Vec<u8> {
    (0..BULK as u32 / 4)
        .flat_map(|word| word.wrapping_mul(0x9e37_79b1).to_le_bytes())
        .collect()
}

pub(crate) fn connect(rig: &Rig) -> TcpStream {
    let stream = rig
        .lab
        .far
        .run(|| TcpStream::connect_timeout(&on(NEAR), TIME_LIMIT))
        .unwrap();
    stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    stream.set_write_timeout(Some(TIME_LIMIT)).unwrap();
    stream
}

pub(crate) fn assert_echoes(mut stream: &TcpStream, message: &[u8]) {
    let mut echo = vec![0; message.len()];
    stream.write_all(message).unwrap();
    stream.read_exact(&mut echo).unwrap();
    assert!(echo == message);
}

fn far_udp_socket(rig: &Rig) -> UdpSocket {
    let socket = rig.lab.far.run(|| UdpSocket::bind(on(FAR))).unwrap();
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    socket
}

#[test]
fn a_tcp_server_echoes_a_bulk_transfer_intact() {
    let rig = Rig::new(&[]);
    let server = rig.echo_server(Protocol::Tcp);
    let (stream, sent, mut echo) = (connect(&rig), bulk(), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| (&stream).write_all(&sent).unwrap());
        (&stream).take(BULK as u64).read_to_end(&mut echo).unwrap();
    });
    assert!(echo == sent);
    stream.shutdown(Shutdown::Write).unwrap();
    server.succeed();
    rig.assert_crossed_rxe(2 * BULK_FRAMES);
    rig.finish();
}

#[test]
fn a_tcp_client_uploads_a_file_intact() {
    let rig = Rig::new(&[]);
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bulk()).unwrap();
    let listener = rig.lab.far.run(|| TcpListener::bind(on(FAR))).unwrap();
    rustix::net::sockopt::set_socket_timeout(
        &listener,
        rustix::net::sockopt::Timeout::Recv,
        Some(TIME_LIMIT),
    )
    .unwrap();
    let (from, to) = (
        format!("OPEN:{}", file.path().display()),
        format!("TCP4:{}", on(FAR)),
    );
    let client = Program::start(&rig.lab.near, socat().args(["-u", &from, &to]));
    let mut upload = Vec::new();
    listener
        .accept()
        .unwrap()
        .0
        .read_to_end(&mut upload)
        .unwrap();
    assert!(upload == bulk());
    client.succeed();
    rig.assert_crossed_rxe(BULK_FRAMES);
    rig.finish();
}

/// The last datagram fills a 4,096-byte message, beyond which rxe loses them.
#[test]
fn a_udp_server_echoes_datagrams_up_to_the_largest_message() {
    let rig = Rig::new(&["--mtu", "4082"]);
    let _server = rig.echo_server(Protocol::Udp);
    let socket = far_udp_socket(&rig);
    let (data, mut echo) = (bulk(), [0; 8192]);
    let lengths: Vec<usize> = (1..4054).step_by(97).chain([4054]).collect();
    for &length in &lengths {
        socket.send_to(&data[length..][..length], on(NEAR)).unwrap();
        let echoed = socket.recv(&mut echo).unwrap();
        assert!(echo[..echoed] == data[length..][..length]);
    }
    rig.assert_crossed_rxe(2 * lengths.len() as u64 - 2);
    rig.finish();
}

#[test]
fn a_udp_client_gets_its_answers() {
    const ROUNDS: u64 = 30;
    let rig = Rig::new(&[]);
    let socket = far_udp_socket(&rig);
    let client = Program::start(
        &rig.lab.near,
        socat().args(["STDIO", &format!("UDP4:{}", on(FAR))]),
    );
    for round in 0..ROUNDS {
        // In one write, since each of socat's reads becomes a datagram.
        let line = format!("question {round}\n");
        client
            .process
            .stdin
            .as_ref()
            .unwrap()
            .write_all(line.as_bytes())
            .unwrap();
        let mut question = [0; 64];
        let (length, sender) = socket.recv_from(&mut question).unwrap();
        assert_eq!(&question[..length], line.as_bytes());
        socket
            .send_to(format!("answer {round}\n").as_bytes(), sender)
            .unwrap();
        client.wait_for_output(&format!("answer {round}\n"));
    }
    rig.assert_crossed_rxe(2 * ROUNDS - 2);
    rig.finish();
}
