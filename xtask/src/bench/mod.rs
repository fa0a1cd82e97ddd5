//! `cargo xtask bench`: many short, pinned, interleaved rounds, and the medians of their ratios.

mod cores;
mod floors;
mod hosts;
mod probe;
mod rows;
pub mod udp;

use std::fs;
use std::io::{IsTerminal, stderr};

use anyhow::{Result, ensure};

use self::cores::Cores;
use self::probe::{Probe, Rig};
use self::rows::{Metric, Place, ROWS, Row};
use crate::{packages, tools};

#[derive(clap::Args)]
#[command(after_help = "Example: cargo xtask bench write_bw 64 --rounds 5\n\n\
    It takes the first two cores that it may use: choose others with taskset.")]
pub struct Options {
    /// Measure only the rows whose names contain all of these words
    filter: Vec<String>,
    /// How often to measure each row
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let wanted = |row: &&Row| options.filter.iter().all(|word| row.name().contains(word));
    let mut results: Vec<Results> = ROWS.iter().filter(wanted).map(Results::new).collect();
    let names: Vec<String> = ROWS.iter().map(Row::name).collect();
    ensure!(
        !results.is_empty(),
        "no row matches; the rows are:\n  {}",
        names.join("\n  ")
    );

    packages::install(packages::BENCH)?;
    let rig = Rig {
        cores: Cores::choose()?,
        softverbs: tools::build_release()?,
        hosts: (results
            .iter()
            .any(|results| results.row.place == Place::TwoHosts))
        .then(hosts::connect)
        .transpose()?,
    };
    for round in 1..=options.rounds {
        let end = if stderr().is_terminal() { '\r' } else { '\n' };
        eprint!("round {round} of {}{end}", options.rounds);
        results.iter_mut().for_each(|results| results.measure(&rig));
    }

    let Cores { server, client } = rig.cores;
    println!("{}, CPUs {} and {}", processor(), server.0, client.0);
    println!(
        "Medians of {} rounds. A ratio is softverbs' figure over the other's,",
        options.rounds
    );
    println!("taken within each round, with its quartiles. GB is 10^9 bytes.");
    results.iter().for_each(Results::print);
    ensure!(
        results
            .iter()
            .flat_map(Results::all)
            .all(|series| !series.failed),
        "a measurement failed"
    );
    Ok(())
}

struct Results {
    row: &'static Row,
    subject: Series,
    beside: Vec<Series>,
}

/// One probe's figures, a round each.
struct Series {
    probe: Probe,
    figures: Vec<f64>,
    failed: bool,
}

impl Results {
    fn new(row: &'static Row) -> Self {
        let series = |probe| Series {
            probe,
            figures: Vec::new(),
            failed: false,
        };
        Self {
            row,
            subject: series(row.subject),
            beside: row.beside.iter().map(|&(probe, _)| series(probe)).collect(),
        }
    }

    fn all(&self) -> impl Iterator<Item = &Series> {
        self.beside.iter().chain([&self.subject])
    }

    /// The subject goes last. After its traffic, perftest spins for some tenths of a second to
    /// learn the clock's frequency, and that must not come between two figures that are compared.
    fn measure(&mut self, rig: &Rig) {
        let order = self.beside.iter_mut().rev().chain([&mut self.subject]);
        for series in order.filter(|series| !series.failed) {
            match rig.measure(series.probe, self.row) {
                Ok(seconds) => series.figures.push(self.row.figure(seconds)),
                Err(error) => {
                    eprintln!("{}: {error:#}", self.row.name());
                    series.failed = true;
                }
            }
        }
    }

    fn print(&self) {
        let median = |series: &Series| match quantile(series.figures.iter().copied(), 0.5) {
            Some(median) if !series.failed => format!("{median:8.3} {:4}", self.row.metric.unit()),
            _ => format!("{:>8} {:4}", "failed", ""),
        };
        println!(
            "\n{:32}{}",
            self.row.name(),
            median(&self.subject).trim_end()
        );
        for (series, &(_, target)) in self.beside.iter().zip(self.row.beside) {
            let comparison = self.compare(series, target).unwrap_or_default();
            let line = format!(
                "  {:30}{}  {comparison}",
                series.probe.to_string(),
                median(series)
            );
            println!("{}", line.trim_end());
        }
    }

    fn compare(&self, other: &Series, target: Option<f64>) -> Option<String> {
        if self.subject.failed || other.failed {
            return None;
        }
        let rounds = self.subject.figures.iter().zip(&other.figures);
        let adds = matches!(
            (self.row.subject, self.row.metric),
            (Probe::Checked(_), Metric::Latency)
        );
        let word = if adds { "adds " } else { "ratio" };
        let relate =
            |(ours, theirs): (&f64, &f64)| if adds { ours - theirs } else { ours / theirs };
        let ratio = |rank| quantile(rounds.clone().map(relate), rank);
        let (low, median, high) = (ratio(0.25)?, ratio(0.5)?, ratio(0.75)?);
        let verdict = target.map_or_else(String::new, |target| {
            let (bound, met) = match self.row.metric {
                Metric::Latency => ("at most", median <= target),
                Metric::MessageRate | Metric::Bandwidth => ("at least", median >= target),
            };
            format!(
                "target {bound} {target}: {}",
                if met { "met" } else { "MISSED" }
            )
        });
        Some(format!(
            "{word} {median:5.2} ({low:.2} to {high:.2})  {verdict}"
        ))
    }
}

/// The value at this rank, from 0 to 1, interpolated between its neighbours.
fn quantile(values: impl IntoIterator<Item = f64>, rank: f64) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let position = values.len().checked_sub(1)? as f64 * rank;
    let (below, above) = (values[position as usize], values[position.ceil() as usize]);
    Some(below + (above - below) * position.fract())
}

fn processor() -> String {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let model = cpuinfo
        .lines()
        .find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    model
        .map_or(std::env::consts::ARCH, |(_, name)| name)
        .to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantile([4.0, 1.0, 2.0, 3.0], 0.5), Some(2.5));
        assert_eq!(quantile([4.0, 1.0, 2.0, 3.0, 5.0], 0.25), Some(2.0));
        assert_eq!(quantile([], 0.5), None);
    }

    #[test]
    fn a_latency_must_be_below_its_target_and_a_rate_above() {
        for (metric, verdict) in [(Metric::Latency, "MISSED"), (Metric::Bandwidth, "met")] {
            let mut results = Results::new(ROWS.iter().find(|row| row.metric == metric).unwrap());
            results.subject.figures = vec![2.0, 6.0, 4.0];
            results.beside[0].figures = vec![1.0, 3.0, 8.0];
            let line = results.compare(&results.beside[0], Some(1.0)).unwrap();
            assert!(
                line.starts_with("ratio  2.00") && line.ends_with(verdict),
                "{line}"
            );
        }
    }
}
