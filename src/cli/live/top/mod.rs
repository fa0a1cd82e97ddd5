//! `softverbs top`: a report for each interval, on the screen or as lines.

mod terminal;
mod view;

use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use self::terminal::{Input, Screen};
use self::view::View;
use super::Filter;
use super::ps::STUCK_AFTER;
use super::report::Report;
use super::snapshot::Snapshot;
use crate::Failure;
use softverbs_observe::check::terminal::is_screen;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    filter: Filter,
    /// The time between updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// Print this many updates as plain text, and end
    #[arg(long, value_name = "COUNT")]
    count: Option<NonZeroU64>,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    let seconds = seconds.filter(|seconds| (0.1..=3600.0).contains(seconds));
    (seconds.map(Duration::from_secs_f64)).ok_or("it must be a number of seconds from 0.1 to 3600")
}

struct Watch<'a> {
    flags: &'a Flags,
    last: Snapshot,
}

impl Watch<'_> {
    fn due(&self) -> Instant {
        self.last.time + self.flags.interval
    }

    fn update(&mut self) -> Result<Report, Failure> {
        let filter = &self.flags.filter;
        let before = std::mem::replace(&mut self.last, Snapshot::take(filter)?);
        Ok(Report::new(filter, &before, &self.last))
    }
}

pub fn run(flags: &Flags) -> Result<i32, Failure> {
    let watch = Watch {
        flags,
        last: Snapshot::take(&flags.filter)?,
    };
    let has_terminal = io::stdin().is_terminal() && is_screen(&io::stdout());
    match flags.count {
        None if has_terminal => show(watch),
        count => print(watch, count.map_or(u64::MAX, NonZeroU64::get)),
    }
}

fn print(mut watch: Watch<'_>, count: u64) -> Result<i32, Failure> {
    for done in 0..count {
        std::thread::sleep(watch.due().saturating_duration_since(Instant::now()));
        let lines = view::lines(&watch.update()?, &watch.flags.filter);
        let gap = if done > 0 { "\n" } else { "" };
        crate::print(format!("{gap}{}\n", lines.join("\n")))?;
    }
    Ok(0)
}

fn show(mut watch: Watch<'_>) -> Result<i32, Failure> {
    let filter = &watch.flags.filter;
    std::thread::sleep(STUCK_AFTER);
    let mut view = View::new(watch.update()?, filter);
    let mut screen = Screen::enter().map_err(Failure::Output)?;
    let mut due = watch.due();
    loop {
        screen
            .draw(|frame| view.draw(frame))
            .map_err(Failure::Output)?;
        match screen.wait(due).map_err(Failure::Output)? {
            Input::Timeout => {
                view.update(watch.update()?);
                // Leave time to read keys, however long a snapshot takes.
                due = watch.due().max(Instant::now() + watch.flags.interval / 2);
            }
            Input::Move(rows) => view.select(rows),
            Input::Redraw => {}
            Input::Quit => return Ok(0),
        }
    }
}
