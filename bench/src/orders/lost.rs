//! How soon a lone order is sent again if it is lost, and what that costs when it was not.

use std::io;
use std::time::Duration;

use sidewire_lab::Tap;
use sidewire_lab::echo::{MESSAGE_LENGTH, Protocol};
use sidewire_tests::TIME_LIMIT;

use super::{Ask, Exchange};
use crate::application::Carrier;
use crate::c_library::set_option;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "lost-order",
    title: "A lost order",
    run,
};

/// Linux delays an ACK for 40 ms.
const LONGER_THAN_A_DELAYED_ACK: Duration = Duration::from_millis(60);

struct Turn {
    resent_after: Duration,
    duplicates: usize,
    window_lost: u64,
}

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let drivers = bench.drivers.iter().map(|driver| Some(driver.as_str()));
    let carriers: Vec<_> = [None].into_iter().chain(drivers).collect();
    let rounds = bench.in_turn(&carriers, |&carrier| take_turn(bench, carrier))?;
    for (carrier, turns) in carriers.iter().zip(&rounds) {
        let worst = |figure: fn(&Turn) -> f64| turns.iter().map(figure).fold(0.0, f64::max);
        let milliseconds = |turn: &Turn| turn.resent_after.as_secs_f64() * 1000.0;
        for (measure, figure, unit, target) in [
            (
                "resent after, median",
                turns.median(milliseconds),
                "ms",
                4.0,
            ),
            ("resent after, worst", worst(milliseconds), "ms", 4.0),
            (
                "duplicates if the ACK is delayed, worst",
                worst(|it| it.duplicates as f64),
                "",
                1.0,
            ),
            (
                "window lost by that, worst",
                worst(|it| it.window_lost as f64),
                "segments",
                0.0,
            ),
        ] {
            let row = Row::new(measure, carrier.unwrap_or("kernel"), figure, Unit(unit));
            report.add(if carrier.is_some() {
                row.at_most(target)
            } else {
                row
            });
        }
    }
    Ok(())
}

fn take_turn(bench: &Bench, carrier: Carrier<'_>) -> Result<Turn> {
    Exchange::visit(
        bench,
        (carrier, Protocol::Tcp),
        |_| {},
        |exchange| {
            let tap = Tap::open(bench.lab.far.interface().index)?;
            // Asking has Linux start to stamp frames.
            let _ = tap.last_arrival();
            let (duplicates, window_lost) = delay_the_ack(exchange, &tap)?;
            Ok(Turn {
                resent_after: lose_an_order(exchange, &tap)?,
                duplicates,
                window_lost,
            })
        },
    )
}

/// When the next frame came with an order after which the trader pauses.
fn next_order(tap: &Tap, limit: Duration) -> Option<Duration> {
    let mut frames = std::iter::from_fn(|| tap.receive(limit));
    frames.find(|frame| frame.ends_with(&[Ask::Pause as u8; MESSAGE_LENGTH / 2]))?;
    tap.last_arrival().ok()
}

/// After a stream of requests and answers, Linux holds each ACK back for its next request.
fn delay_the_ack(exchange: &Exchange<'_>, tap: &Tap) -> io::Result<(usize, u64)> {
    let before = exchange.ask(Ask::Window)?;
    exchange.ask(Ask::Pause)?;
    let copies = std::iter::from_fn(|| next_order(tap, LONGER_THAN_A_DELAYED_ACK)).count();
    exchange.trader.tell("");
    // The window falls, if it does, once something later is acknowledged.
    exchange.ask(Ask::Cost)?;
    let after = exchange.ask(Ask::Window)?;
    Ok((copies.saturating_sub(1), before.saturating_sub(after)))
}

fn lose_an_order(exchange: &Exchange<'_>, tap: &Tap) -> io::Result<Duration> {
    while tap.receive(Duration::ZERO).is_some() {}
    drop_segments(exchange)?;
    exchange.request(Ask::Pause)?;
    let times = next_order(tap, TIME_LIMIT).zip(next_order(tap, TIME_LIMIT));
    let (first, second) = times.ok_or(io::Error::other("the order was never sent again"))?;
    Ok(second.saturating_sub(first))
}

/// Has the exchange's socket drop every segment.
fn drop_segments(exchange: &Exchange<'_>) -> io::Result<()> {
    let mut drop_all = libc::sock_filter {
        code: libc::BPF_RET as u16,
        jt: 0,
        jf: 0,
        k: 0,
    };
    let program = libc::sock_fprog {
        len: 1,
        filter: &mut drop_all,
    };
    set_option(
        &exchange.socket,
        libc::SOL_SOCKET,
        libc::SO_ATTACH_FILTER,
        program,
    )
}
