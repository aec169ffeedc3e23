//! The two kinds of plot: latency by percentile, and figures beside their targets.

use sidewire_lab::echo::Latencies;
use svg::node::element::{Line, Polyline, Rectangle, Text};
use svg::{Document, Node};

use super::{Row, Unit};

const WIDTH: f64 = 860.0;
const TOP: f64 = 50.0;
const LINE_HEIGHT: f64 = 22.0;
const GRID: &str = "#dddddd";
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 7] = [
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000",
];

type Point = (f64, f64);

/// Both axes are logarithmic. Each further nine of a percentile takes the same width.
pub(super) fn percentiles(title: &str, series: &[(String, Latencies)]) -> Document {
    const NINES: [f64; 5] = [std::f64::consts::LOG10_2, 1.0, 2.0, 3.0, 4.0];
    let (left, right, bottom) = (80.0, 620.0, 400.0);
    let curves: Vec<_> = series.iter().map(|(_, times)| curve(times)).collect();
    let ticks = round_numbers_around(curves.iter().flatten().map(|point| point.1));
    let (low, high) = (ticks[0].ln(), ticks[ticks.len() - 1].ln());
    let x = |nines: f64| left + (right - left) * (nines - NINES[0]) / (NINES[4] - NINES[0]);
    let y = |time: f64| bottom - (bottom - TOP) * (time.ln() - low) / (high - low);

    let mut page = page(title, bottom + 40.0);
    for nines in NINES {
        let name = format!("p{}", percent(nines) as f32);
        page.append(line((x(nines), TOP), (x(nines), bottom), GRID));
        page.append(text(name, (x(nines), bottom + 20.0), "middle"));
    }
    for &time in &ticks {
        let name = Unit::MICROSECONDS.show(time);
        page.append(line((left, y(time)), (right, y(time)), GRID));
        page.append(text(name, (left - 8.0, y(time) + 4.0), "end"));
    }
    for (index, ((name, _), curve)) in series.iter().zip(&curves).enumerate() {
        let level = TOP + LINE_HEIGHT * index as f64;
        let points = curve.iter().map(|&(nines, time)| (x(nines), y(time)));
        page.append(stroke(points, index));
        page.append(stroke(
            [(right + 16.0, level), (right + 40.0, level)],
            index,
        ));
        page.append(text(name, (right + 46.0, level + 4.0), "start"));
    }
    page
}

/// Nines and microseconds, as far as the samples reach.
fn curve(times: &Latencies) -> Vec<Point> {
    let reach = (times.count() as f64).log10();
    (3..=40)
        .map(|tenths| f64::from(tenths) / 10.0)
        .take_while(|&nines| nines <= reach)
        .map(|nines| (nines, times.percentile(percent(nines)).max(0.001)))
        .collect()
}

fn percent(nines: f64) -> f64 {
    100.0 - 100.0 * 0.1_f64.powf(nines)
}

/// At least two of 1, 2, 5, 10, 20 and so on, from below the values to above them.
fn round_numbers_around(values: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
    let low = values.clone().reduce(f64::min).unwrap_or(1.0);
    let high = values.fold(low, f64::max);
    let steps = |power| [1.0, 2.0, 5.0].map(|step| step * 10_f64.powi(power));
    let all: Vec<f64> = (-4..12).flat_map(steps).collect();
    let [first, last] = [low, high].map(|value| all.partition_point(|&tick| tick <= value));
    all[first - 1..=last].to_vec()
}

/// A bar for each row that has a target, scaled so that the targets lie on one line.
pub(super) fn targets(title: &str, rows: &[Row]) -> Option<Document> {
    let (left, target_width) = (440.0, 130.0);
    let rows: Vec<_> = rows
        .iter()
        .filter_map(|row| Some((row, row.target?)))
        .collect();
    let bottom = TOP + LINE_HEIGHT * rows.len() as f64;
    let mut page = page(title, bottom + 30.0);
    for (index, &(row, target)) in rows.iter().enumerate() {
        let level = TOP + LINE_HEIGHT * index as f64;
        let share = (row.figure / target.limit().max(f64::MIN_POSITIVE)).min(1.5);
        let colour = COLOURS[usize::from(row.met() == Some(false))];
        let [measure, driver, figure, _, target, _] = row.cells();
        let (name, value) = (
            format!("{measure}, {driver}"),
            format!("{figure} ({target})"),
        );
        page.append(text(name, (left - 8.0, level + 13.0), "end"));
        page.append(rectangle(
            (left, level),
            (target_width * share, 16.0),
            colour,
        ));
        page.append(text(
            value,
            (left + 1.55 * target_width, level + 13.0),
            "start",
        ));
    }
    let mark = left + target_width;
    page.append(line((mark, TOP - 6.0), (mark, bottom), "black"));
    page.append(text("target", (mark, bottom + 16.0), "middle"));
    (!rows.is_empty()).then_some(page)
}

fn page(title: &str, height: f64) -> Document {
    Document::new()
        .set("viewBox", (0.0, 0.0, WIDTH, height))
        .set("font-family", "sans-serif")
        .set("font-size", 12)
        .add(rectangle((0.0, 0.0), (WIDTH, height), "white"))
        .add(text(title, (WIDTH / 2.0, 26.0), "middle").set("font-size", 16))
}

fn text(words: impl Into<String>, (x, y): Point, anchor: &str) -> Text {
    let text = Text::new(words).set("text-anchor", anchor);
    text.set("x", x.round()).set("y", y.round())
}

fn line(from: Point, to: Point, colour: &str) -> Line {
    let line = Line::new().set("stroke", colour);
    let line = line.set("x1", from.0.round()).set("y1", from.1.round());
    line.set("x2", to.0.round()).set("y2", to.1.round())
}

fn rectangle((x, y): Point, (width, height): Point, colour: &str) -> Rectangle {
    let shape = Rectangle::new().set("fill", colour).set("x", x).set("y", y);
    shape.set("width", width.round()).set("height", height)
}

/// In the colour of the series with this index; dashed once the colours are used up.
fn stroke(points: impl IntoIterator<Item = Point>, index: usize) -> Polyline {
    let points = points.into_iter().map(|(x, y)| format!("{x:.1},{y:.1}"));
    let dashes = if index < COLOURS.len() { "none" } else { "5" };
    Polyline::new()
        .set("points", points.collect::<Vec<_>>().join(" "))
        .set("fill", "none")
        .set("stroke", COLOURS[index % COLOURS.len()])
        .set("stroke-dasharray", dashes)
        .set("stroke-width", 2)
}
