//! `--summary`: counts and times for each call, and sizes and latencies for each QP.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Write};
use std::rc::Rc;

use softverbs_observe::trace::{Call, Item, Nanoseconds, Object, Opcode, Step};

use super::{Filter, Format};
use crate::live::text::{scaled, table, titles};

#[derive(Default)]
pub struct Summary {
    functions: HashMap<Rc<str>, Calls>,
    /// By the serial number of the QP.
    qps: BTreeMap<u64, (Rc<Object>, BTreeMap<Opcode, Requests>)>,
}

#[derive(Default)]
struct Calls {
    count: u64,
    errors: u64,
    nanoseconds: u64,
    /// Empty polls are not timed one by one.
    longest: Option<u64>,
}

/// The requests of one QP that have one opcode.
#[derive(Default)]
struct Requests {
    count: u64,
    errors: u64,
    bytes: u64,
    sizes: Histogram,
    latencies: Histogram,
}

/// Counts values by their first 10 bits, so it is exact to 0.2% and its size is bounded.
#[derive(Default)]
struct Histogram {
    /// The greatest value of each bucket, and its count.
    buckets: BTreeMap<u64, (u64, u64)>,
    count: u64,
}

impl Histogram {
    fn add(&mut self, value: u64) {
        let dropped = (u64::BITS - value.leading_zeros()).saturating_sub(10);
        let (greatest, count) = self.buckets.entry(value >> dropped << dropped).or_default();
        *greatest = value.max(*greatest);
        *count += 1;
        self.count += 1;
    }

    /// The value of the nearest rank.
    fn percentile(&self, percent: u64) -> Option<u64> {
        let (rank, mut seen) = ((self.count * percent).div_ceil(100), 0);
        self.buckets.values().find_map(|(value, count)| {
            seen += count;
            (seen >= rank).then_some(*value)
        })
    }
}

impl Summary {
    fn requests(&mut self, qp: &Rc<Object>, opcode: Opcode) -> &mut Requests {
        let entry = self
            .qps
            .entry(qp.serial)
            .or_insert_with(|| (qp.clone(), BTreeMap::new()));
        entry.1.entry(opcode).or_default()
    }

    fn returned(&mut self, call: &Call, filter: &Filter) {
        let calls = self.functions.entry(call.function.clone()).or_default();
        let duration = call.duration().map(|it| it.0);
        calls.count += 1;
        calls.errors += u64::from(call.errno != 0);
        calls.nanoseconds = calls.nanoseconds.saturating_add(duration.unwrap_or(0));
        calls.longest = calls.longest.max(duration);
        for item in filter.items(call) {
            match item {
                Item::Posted { work, .. } if work.wqe.opcode != Opcode::Receive => {
                    self.requests(&work.queue, work.wqe.opcode)
                        .add(work.wqe.len);
                }
                Item::Completed(completed) => {
                    let (cqe, work) = (&completed.cqe, completed.work.as_ref());
                    let is_receive = cqe.operation().is_some_and(|it| it.is_receive());
                    let opcode = work
                        .map(|it| it.wqe.opcode)
                        .or(is_receive.then_some(Opcode::Receive));
                    let Some(opcode) = opcode else { continue };
                    let requests = self.requests(&completed.qp, opcode);
                    requests.errors += u64::from(cqe.status != 0);
                    if is_receive {
                        requests.add(cqe.len.into());
                    }
                    if let Some((work, end)) = work.zip(call.end).filter(|_| cqe.status == 0) {
                        requests.latencies.add(end.saturating_sub(work.time));
                    }
                }
                _ => {}
            }
        }
    }

    fn calls_table(&self) -> Vec<String> {
        let mut functions = Vec::from_iter(&self.functions);
        functions.sort_by_key(|(name, calls)| (Reverse(calls.nanoseconds), *name));
        let rows = functions.into_iter().map(|(name, calls)| {
            let counts = [
                name.to_string(),
                calls.count.to_string(),
                calls.errors.to_string(),
            ];
            let times = [
                Some(calls.nanoseconds),
                calls.nanoseconds.checked_div(calls.count),
                calls.longest,
            ];
            counts.into_iter().chain(times.map(time)).collect()
        });
        let titles = titles(&["CALL", "COUNT", "ERRORS", "TOTAL", "MEAN", "MAX"]);
        table(&Vec::from_iter([titles].into_iter().chain(rows)))
    }

    fn qps_table(&self) -> Vec<String> {
        let mut rows = vec![titles(&[
            "PROCESS",
            "QP",
            "OPCODE",
            "COUNT",
            "ERRORS",
            "BYTES",
            "MIN SIZE",
            "MEDIAN SIZE",
            "MAX SIZE",
            "P50",
            "P90",
            "P99",
            "MAX",
        ])];
        let mut qps = Vec::from_iter(self.qps.values());
        qps.sort_by_key(|(qp, _)| qp.process.index);
        for (qp, opcodes) in qps {
            for (opcode, it) in opcodes {
                let size = |percent| {
                    it.sizes
                        .percentile(percent)
                        .map_or("-".into(), |size| size.to_string())
                };
                let mut row = vec![
                    format!("{} ({})", qp.process.pid, qp.process.name),
                    qp.to_string(),
                    opcode.to_string(),
                    it.count.to_string(),
                    it.errors.to_string(),
                    scaled(it.bytes as f64, "B"),
                ];
                row.extend([0, 50, 100].map(size));
                row.extend([50, 90, 99, 100].map(|percent| time(it.latencies.percentile(percent))));
                rows.push(row);
            }
        }
        table(&rows)
    }
}

fn time(nanoseconds: Option<u64>) -> String {
    nanoseconds.map_or("-".into(), |it| Nanoseconds(it).to_string())
}

impl Requests {
    fn add(&mut self, len: u64) {
        self.count += 1;
        self.bytes = self.bytes.saturating_add(len);
        self.sizes.add(len);
    }
}

impl Format for Summary {
    fn take(&mut self, step: Step<'_>, filter: &Filter, _: &mut dyn Write) -> io::Result<()> {
        match step {
            Step::Returned(call) if filter.shows(call) => self.returned(call, filter),
            Step::EmptyPolls(polls) => {
                let calls = self
                    .functions
                    .entry(format!("{} (empty)", polls.function).into())
                    .or_default();
                calls.count = calls.count.saturating_add(polls.count);
                calls.nanoseconds = calls.nanoseconds.saturating_add(polls.inside);
            }
            _ => {}
        }
        Ok(())
    }

    fn finish(&mut self, _: &Filter, out: &mut dyn Write) -> io::Result<()> {
        if !self.functions.is_empty() {
            writeln!(out, "{}", self.calls_table().join("\n"))?;
        }
        if !self.qps.is_empty() {
            writeln!(out, "\n{}", self.qps_table().join("\n"))?;
            writeln!(
                out,
                "P50 to MAX are the times from a post until its completion was polled."
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_nearest_ranks_and_large_values_share_buckets() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.percentile(50), None);
        (1..=100).for_each(|value| histogram.add(value));
        assert_eq!(
            [0, 50, 99, 100].map(|it| histogram.percentile(it)),
            [1, 50, 99, 100].map(Some)
        );

        (1..1_000_000)
            .step_by(7)
            .for_each(|value| histogram.add(value));
        assert!(histogram.buckets.len() < 7000);
        assert!(histogram.percentile(50).unwrap().abs_diff(500_000) < 1500);
    }
}
