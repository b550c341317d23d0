//! Draws one job with and without the layer.

use std::{fmt::Write, time::Duration};

use crate::sim::{Algorithm, Client, Dialect, Rounding, Run, Scenario, grids};

const PANEL: (f64, f64) = (330.0, 190.0);
const ACCEPTED: &str = "#1f6fb2";
const REFUSED: &str = "#c8452c";

pub fn draw() -> String {
    let job = Scenario {
        algorithm: Algorithm::SlidingLog,
        dialect: Dialect::Delta(Rounding::Up),
        limit: 20,
        window: Duration::from_secs(10),
        callers: 64,
        calls: 200,
        ..grids::stated()[0]
    };
    let runs = [
        (
            "Only honouring Retry-After",
            job.run(Client::RetryAfterOnly),
        ),
        ("With tower-pace", job.run(Client::Paced)),
    ];
    let seconds = runs
        .iter()
        .map(|(_, run)| run.time.as_secs().next_multiple_of(20))
        .max()
        .unwrap_or(20);
    let top = runs
        .iter()
        .flat_map(|(_, run)| [true, false].map(|kind| times(run, kind).len()))
        .max()
        .unwrap_or(0);
    let mut svg = String::from(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 800 310' font-family='sans-serif' font-size='12' fill='#333'>\n\
         <rect width='800' height='310' fill='#fff'/>\n\
         <text x='400' y='300' text-anchor='middle'>Requests so far, by seconds into the job: \
         200 calls from 64 callers, against a simulated limit of 20 per 10 s</text>\n",
    );
    for (at, (title, run)) in runs.iter().enumerate() {
        panel(
            &mut svg,
            50 + 390 * at,
            title,
            run,
            (seconds, top.next_multiple_of(100)),
        )
        .expect("writing to a string");
    }
    svg + "</svg>\n"
}

fn times(run: &Run, accepted: bool) -> Vec<f64> {
    run.seen
        .iter()
        .filter(|(_, kind)| *kind == accepted)
        .map(|(time, _)| *time)
        .collect()
}

fn panel(
    svg: &mut String,
    left: usize,
    title: &str,
    run: &Run,
    (seconds, top): (u64, usize),
) -> std::fmt::Result {
    let x = |time: f64| time / seconds as f64 * PANEL.0;
    let y = |count: usize| PANEL.1 * (1.0 - count as f64 / top as f64);
    writeln!(
        svg,
        "<g transform='translate({left} 65)'><text y='-40' font-size='15' font-weight='bold'>{title}</text>"
    )?;
    writeln!(
        svg,
        "<text y='-20'><tspan fill='{ACCEPTED}'>{} accepted</tspan>, <tspan fill='{REFUSED}'>{} refused</tspan>, {} lost, in {:.0} s</text>",
        times(run, true).len(),
        times(run, false).len(),
        run.lost,
        run.time.as_secs_f64(),
    )?;
    for count in (0..=top).step_by(100) {
        let y = y(count);
        writeln!(
            svg,
            "<path d='M0 {y:.1}H{}' stroke='#ddd'/><text x='-6' y='{:.1}' text-anchor='end'>{count}</text>",
            PANEL.0,
            y + 4.0
        )?;
    }
    for second in (0..=seconds).step_by(20) {
        writeln!(
            svg,
            "<text x='{:.1}' y='{}' text-anchor='middle'>{second}</text>",
            x(second as f64),
            PANEL.1 + 18.0
        )?;
    }
    for (accepted, colour) in [(false, REFUSED), (true, ACCEPTED)] {
        write!(
            svg,
            "<path fill='none' stroke='{colour}' stroke-width='2' d='M0 {}",
            PANEL.1
        )?;
        for (before, time) in times(run, accepted).into_iter().enumerate() {
            write!(svg, "H{:.1}V{:.1}", x(time), y(before + 1))?;
        }
        writeln!(svg, "H{:.1}'/>", x(run.time.as_secs_f64()))?;
    }
    writeln!(svg, "</g>")
}
