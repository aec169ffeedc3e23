//! An ordinary blocking client of the echo program, which holds the stopwatch. It knows nothing of
//! sidewire.
//!
//! For each line of its input, a number of milliseconds, it makes round trips for that long. It
//! answers with a line of their times in nanoseconds.

use std::io::{self, BufWriter, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use sidewire_lab::echo::MESSAGE_LENGTH;

const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) fn run(server: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    let (mut out, mut times) = (BufWriter::new(io::stdout()), Vec::new());
    for line in io::stdin().lines() {
        let length = Duration::from_millis(line?.parse().map_err(io::Error::other)?);
        let start = Instant::now();
        while times.is_empty() || start.elapsed() < length {
            times.push(round_trip(&mut stream, times.len() as u8)?);
        }
        for time in times.drain(..) {
            write!(out, "{} ", time.as_nanos())?;
        }
        writeln!(out)?;
        out.flush()?;
    }
    Ok(())
}

fn round_trip(stream: &mut TcpStream, filling: u8) -> io::Result<Duration> {
    let (request, mut reply) = ([filling; MESSAGE_LENGTH], [!filling; MESSAGE_LENGTH]);
    let start = Instant::now();
    stream.write_all(&request)?;
    stream.read_exact(&mut reply)?;
    let elapsed = start.elapsed();
    (reply == request)
        .then_some(elapsed)
        .ok_or_else(|| io::Error::other("the echo is wrong"))
}
