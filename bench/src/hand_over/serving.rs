//! The worst round trip to a server that forks for each connection.

use std::io::Write;
use std::net::Ipv4Addr;

use super::*;
use crate::c_library::check;

const PAUSE: Duration = Duration::from_millis(1);
/// A row's name, how many connections it takes, and how many round trips each has. The long one lasts
/// until its child has opened a device and adopted it.
const ROWS: [(&str, usize, usize); 2] = [
    ("worst round trip, forking, 20 × 20 ms", 20, 20),
    ("worst round trip, forking, 1.5 s", 1, 1500),
];

pub(super) fn run(bench: &Bench, contenders: &[Option<&str>], report: &mut Report) -> Result<()> {
    let results = bench.in_turn(contenders, |&driver| take_turn(bench, driver))?;
    for (driver, ours) in bench.drivers.iter().zip(&results[1..]) {
        for (index, (name, ..)) in ROWS.into_iter().enumerate() {
            let worst = |turn: &[Duration; 2]| turn[index].as_secs_f64() * 1e6;
            let sides = [ours, &results[0]];
            report.add(Row::ratio(name, driver, sides, Unit::MICROSECONDS, worst).at_most(2.0));
        }
    }
    Ok(())
}

fn take_turn(bench: &Bench, driver: Option<&str>) -> Result<[Duration; 2]> {
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    let total: usize = ROWS.iter().map(|it| it.1).sum();
    // `--strict` would have each child open a device before it answers.
    let mut command = Command::new(server::executable());
    if let Some(driver) = driver {
        command = sidewire_tests::sidewire();
        command
            .args(["run", "--driver", driver, "--"])
            .arg(server::executable());
    }
    command.arg("serve");
    let server = Program::start(near, command.args(["forking-server", &total.to_string()]));
    server.wait_for_output("ready");
    sleep(REST);
    let mut worst = [Duration::ZERO; 2];
    for (worst, (_, connections, trips)) in worst.iter_mut().zip(ROWS) {
        for _ in 0..connections {
            let mut stream = far.run(|| TcpStream::connect((near.ipv4(), PORT)))?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(TIME_LIMIT))?;
            for _ in 0..bench.size(trips, 2) {
                let start = Instant::now();
                stream.write_all(&[0])?;
                stream.read_exact(&mut [0])?;
                *worst = start.elapsed().max(*worst);
                sleep(PAUSE);
            }
        }
    }
    server.succeed();
    Ok(worst)
}

/// Ends once it has served so many.
pub(crate) fn serve_by_forking(connections: usize) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    println!("ready");
    for _ in 0..connections {
        let (mut stream, _) = listener.accept()?;
        // SAFETY: the process has no other thread of its own.
        if check(unsafe { libc::fork() })? == 0 {
            drop(listener);
            stream.set_nodelay(true)?;
            while stream.read(&mut [0])? == 1 {
                stream.write_all(&[0])?;
            }
            return Ok(());
        }
    }
    // SAFETY: no status is asked for.
    while unsafe { libc::wait(std::ptr::null_mut()) } > 0 {}
    Ok(())
}
