//! Measures each row and what it is compared with, and checks the ratios against the targets.

use anyhow::{Result, ensure};

use super::benchmark::{Benchmark, Testbed};
use super::report::{line, number, table, verdict};
use super::rows::{Metric, Row};
use super::{median, quantile, rounds};

pub fn run(testbed: &Testbed, rows: &[&'static Row], count: u32) -> Result<()> {
    let mut results: Vec<RowResults> = rows.iter().copied().map(RowResults::new).collect();
    for _ in rounds("rows", count) {
        results
            .iter_mut()
            .for_each(|results| results.measure(testbed));
    }

    println!("\nMedians of {count} rounds. A ratio is softverbs' figure over the other's,");
    println!("taken within each round, with its quartiles.\n");
    let mut lines = vec![line(["test", "softverbs", "beside it", "ratio", "target"])];
    lines.extend(results.iter().flat_map(RowResults::lines));
    print!("{}", table(&lines));
    let mut all =
        (results.iter()).flat_map(|results| results.beside.iter().chain([&results.subject]));
    ensure!(!all.any(|series| series.failed), "a measurement failed");
    Ok(())
}

struct RowResults {
    row: &'static Row,
    subject: Series,
    beside: Vec<Series>,
}

/// The figures of one benchmark, one for each round.
pub struct Series {
    benchmark: Benchmark,
    figures: Vec<f64>,
    pub failed: bool,
}

impl Series {
    pub fn new(benchmark: Benchmark) -> Self {
        Self {
            benchmark,
            figures: Vec::new(),
            failed: false,
        }
    }

    /// Adds a figure. After a failure it does nothing.
    pub fn measure(&mut self, testbed: &Testbed, row: &Row) {
        if self.failed {
            return;
        }
        match testbed.measure(self.benchmark, row) {
            Ok(seconds) => self.figures.push(row.figure(seconds)),
            Err(error) => {
                eprintln!("{}: {error:#}", row.name());
                self.failed = true;
            }
        }
    }

    pub fn median(&self) -> Option<f64> {
        median(self.figures.iter().copied()).filter(|_| !self.failed)
    }
}

impl RowResults {
    fn new(row: &'static Row) -> Self {
        Self {
            row,
            subject: Series::new(row.subject),
            beside: Vec::from_iter(
                row.beside
                    .iter()
                    .map(|&(benchmark, _)| Series::new(benchmark)),
            ),
        }
    }

    /// The subject goes last. After its traffic, perftest spins for some tenths of a second to
    /// learn the clock's frequency, and that must not come between two figures that are compared.
    fn measure(&mut self, testbed: &Testbed) {
        for series in self.beside.iter_mut().rev().chain([&mut self.subject]) {
            series.measure(testbed, self.row);
        }
    }

    fn lines(&self) -> impl Iterator<Item = Vec<String>> {
        let show = |series: &Series| match series.median() {
            Some(median) => format!("{} {}", number(median), self.row.metric.unit()),
            None => "failed".into(),
        };
        let mut first = Some([self.row.name(), show(&self.subject)]);
        let others = self.beside.iter().zip(self.row.beside);
        others.map(move |(other, &(_, target))| {
            let [name, ours] = first.take().unwrap_or_default();
            let [ratio, target] = self.compare(other, target).unwrap_or_default();
            let theirs = format!("{}, {}", other.benchmark, show(other));
            vec![name, ours, theirs, ratio, target]
        })
    }

    /// The ratio, and the verdict.
    fn compare(&self, other: &Series, target: Option<f64>) -> Option<[String; 2]> {
        if self.subject.failed || other.failed {
            return None;
        }
        let rounds = self.subject.figures.iter().zip(&other.figures);
        let adds = matches!(
            (self.row.subject, self.row.metric),
            (
                Benchmark::Checked(_) | Benchmark::Traced(_),
                Metric::Latency
            )
        );
        let (word, unit) = if adds { ("adds ", " µs") } else { ("", "") };
        let relate =
            |(ours, theirs): (&f64, &f64)| if adds { ours - theirs } else { ours / theirs };
        let ratio = |rank| quantile(rounds.clone().map(relate), rank);
        let (low, median, high) = (ratio(0.25)?, ratio(0.5)?, ratio(0.75)?);
        let verdict = target.map(|target| match self.row.metric {
            Metric::Latency => verdict(&format!("at most {target}{unit}"), median <= target),
            _ => verdict(&format!("at least {target}"), median >= target),
        });
        Some([
            format!("{word}{median:.2}{unit} ({low:.2} to {high:.2})"),
            verdict.unwrap_or_default(),
        ])
    }
}

#[cfg(test)]
mod tests {
    use super::super::rows::ROWS;
    use super::*;

    #[test]
    fn a_latency_must_be_below_its_target_and_a_rate_above() {
        for (metric, expected) in [
            (Metric::Latency, "at most 1: **missed**"),
            (Metric::Bandwidth, "at least 1"),
        ] {
            let mut results =
                RowResults::new(ROWS.iter().find(|row| row.metric == metric).unwrap());
            results.subject.figures = vec![2.0, 6.0, 4.0];
            results.beside[0].figures = vec![1.0, 3.0, 8.0];
            let cells = results.compare(&results.beside[0], Some(1.0)).unwrap();
            assert_eq!(cells, ["2.00 (1.25 to 2.00)", expected]);
        }
    }
}
