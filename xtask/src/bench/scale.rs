//! Large jobs, each at its full size and at a tenth of it.

use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use self::Target::{AtMost, Flat, Shown};
use super::benchmark::Testbed;
use super::report::{line, number, table, verdict};
use super::scale_program::JobOutput;
use super::{median, rounds};
use crate::pair;

/// How much more each item may cost in the full job than in the tenth, since less of it fits in the
/// caches. Were the cost quadratic, this would be 10.
const GROWTH: f64 = 2.0;

pub const JOBS: &[Job] = &[
    Job::new("20,000 connected QPs", "qps::many::processes", 20_000, QPS),
    Job::new("20,000 connected QPs", "qps::many::processes", 20_000, QPS).over_udp(),
    Job::new(
        "100,000 regions of 64 B",
        "memory::small_regions",
        100_000,
        REGIONS,
    ),
    Job::new(
        "10,000 regions of 2 MiB",
        "memory::large_regions",
        10_000,
        REGIONS,
    ),
    Job::new(
        "a region of 16 GiB",
        "memory::huge_region",
        16 << 10,
        &[
            figure("CPU to register it", "cpu", MICROSECONDS, Flat),
            figure("pages touched", "touched", COUNT, AtMost(0.0)),
        ],
    ),
    MESSAGE,
    MESSAGE.over_udp(),
    Job::new(
        "128 processes, all to all",
        "qps::all_to_all",
        128,
        &[
            figure("CPU for each QP", "cpu", MICROSECONDS, Flat),
            figure("resident for each QP", "bytes", KIB, Flat),
            figure(
                "descriptors of a process",
                "descriptors",
                COUNT,
                AtMost(1024.0),
            ),
        ],
    ),
    Job::new(
        "10,000 CM connections, in turn",
        "connections::in_turn::processes",
        10_000,
        &[
            figure("CPU for each", "cpu", MICROSECONDS, Flat),
            figure("left behind by each", "bytes", BYTES, AtMost(1.0)),
        ],
    ),
    Job::new(
        "10,000 CM connections, at once",
        "connections::at_once::processes",
        10_000,
        &[figure("CPU for each", "cpu", MICROSECONDS, Flat)],
    ),
    Job::new(
        "10,000 CM ids, with events unread",
        "connections::unread_events",
        10_000,
        &[figure("CPU for each", "cpu", MICROSECONDS, Flat)],
    ),
    Job::new(
        "malloc and free, beside glibc's own",
        "allocator::churning",
        200_000,
        &[
            figure("time for a pair", "pair", NANOSECONDS, Shown),
            figure("added with no region", "none", PERCENT, AtMost(5.0)),
            figure("with a mapped one", "mapped", PERCENT, AtMost(5.0)),
            figure("with one in the heap", "heap", PERCENT, AtMost(5.0)),
        ],
    ),
    IDLE,
    IDLE.over_udp(),
    Job {
        title: "starting `true`",
        work: Work::Start,
        link: "shm",
        figures: &[figure("time added", "added", MILLISECONDS, AtMost(10.0))],
    },
];

const QPS: &[Figure] = &[
    figure("CPU for each", "cpu", MICROSECONDS, Flat),
    figure("resident for each", "bytes", KIB, AtMost(8.0)),
    figure(
        "latency on one, over that alone",
        "slowdown",
        COUNT,
        AtMost(1.1),
    ),
];
const REGIONS: &[Figure] = &[
    figure("CPU for each", "cpu", MICROSECONDS, Flat),
    figure("resident for each", "bytes", BYTES, Flat),
];
const MESSAGE: Job = Job::new(
    "a write of 1 GiB",
    "memory::huge_message::processes",
    1 << 10,
    &[
        figure("sender's CPU for each MiB", "cpu", MICROSECONDS, Flat),
        figure("longest post to its QP", "post", MILLISECONDS, AtMost(10.0)),
        figure(
            "longest read on another QP",
            "trip",
            MILLISECONDS,
            AtMost(10.0),
        ),
    ],
);
const IDLE: Job = Job {
    title: "idle, until 5 s pass without a wake-up",
    work: Work::Once("connections::idle::processes", 5000),
    link: "shm",
    figures: &[figure(
        "last wake-up after the work",
        "settled",
        SECONDS,
        Shown,
    )],
};

pub struct Job {
    title: &'static str,
    work: Work,
    link: &'static str,
    figures: &'static [Figure],
}

enum Work {
    /// A case of the C program, and its full size.
    Case(&'static str, u32),
    /// A case that waits for timers to expire. It has no noise to average, so it runs once.
    Once(&'static str, u32),
    /// The time that `softverbs run` adds to starting a program.
    Start,
}

struct Figure {
    title: &'static str,
    /// The name under which the job prints it.
    name: &'static str,
    unit: Unit,
    target: Target,
}

const fn figure(title: &'static str, name: &'static str, unit: Unit, target: Target) -> Figure {
    Figure {
        title,
        name,
        unit,
        target,
    }
}

/// A suffix, and how many seconds or bytes it stands for.
type Unit = (&'static str, f64);
const NANOSECONDS: Unit = (" ns", 1e-9);
const MICROSECONDS: Unit = (" µs", 1e-6);
const MILLISECONDS: Unit = (" ms", 1e-3);
const SECONDS: Unit = (" s", 1.0);
const BYTES: Unit = (" B", 1.0);
const KIB: Unit = (" KiB", 1024.0);
const PERCENT: Unit = ("%", 0.01);
const COUNT: Unit = ("", 1.0);

enum Target {
    /// No more than [`GROWTH`] times the figure at a tenth.
    Flat,
    AtMost(f64),
    Shown,
}

impl Job {
    const fn new(
        title: &'static str,
        case: &'static str,
        size: u32,
        figures: &'static [Figure],
    ) -> Self {
        Self {
            title,
            work: Work::Case(case, size),
            link: "shm",
            figures,
        }
    }

    const fn over_udp(self) -> Self {
        Self {
            link: "udp",
            ..self
        }
    }

    fn title(&self) -> String {
        let link = if self.link == "udp" { ", over UDP" } else { "" };
        format!("{}{link}", self.title)
    }

    pub fn name(&self) -> String {
        format!("scale {}", self.title())
    }

    fn measure(&self, testbed: &Testbed, count: u32) -> Result<Vec<Vec<String>>> {
        let (mut tenths, mut wholes) = (Vec::new(), Vec::new());
        let count = if let Work::Once(..) = self.work {
            1
        } else {
            count
        };
        for _ in rounds(&self.name(), count) {
            wholes.push(match self.work {
                Work::Case(case, size) => {
                    tenths.push(testbed.scale_program.run(
                        testbed,
                        case,
                        size.div_ceil(10),
                        self.link,
                    )?);
                    testbed.scale_program.run(testbed, case, size, self.link)?
                }
                Work::Once(case, size) => {
                    testbed.scale_program.run(testbed, case, size, self.link)?
                }
                Work::Start => start(testbed)?,
            });
        }
        let mut title = Some(self.title());
        let line = |figure: &Figure| {
            let (tenth, whole) = (figure.median(&tenths)?, figure.median(&wholes)?);
            let show = |value| format!("{}{}", number(value), figure.unit.0);
            let whole = whole.context("no rounds")?;
            Ok(vec![
                title.take().unwrap_or_default(),
                figure.title.into(),
                tenth.map(show).unwrap_or_default(),
                show(whole),
                figure.judge(tenth.unwrap_or(whole), whole),
            ])
        };
        self.figures.iter().map(line).collect()
    }
}

impl Figure {
    fn median(&self, runs: &[JobOutput]) -> Result<Option<f64>> {
        let values: Result<Vec<f64>> = runs.iter().map(|run| run.get(self.name)).collect();
        Ok(median(values?).map(|value| value / self.unit.1))
    }

    fn judge(&self, tenth: f64, whole: f64) -> String {
        match self.target {
            Flat => verdict("flat", whole <= GROWTH * tenth),
            AtMost(most) => verdict(&format!("at most {most}{}", self.unit.0), whole <= most),
            Shown => String::new(),
        }
    }
}

pub fn run(testbed: &Testbed, jobs: &[&Job], count: u32) -> Result<()> {
    let mut lines = vec![line(["job", "figure", "at a tenth", "in full", "target"])];
    let mut has_failed = false;
    for job in jobs {
        lines.extend(job.measure(testbed, count).unwrap_or_else(|error| {
            eprintln!("{}: {error:#}", job.name());
            has_failed = true;
            vec![line([&job.title(), "failed", "", "", ""])]
        }));
    }
    println!(
        "\nMedians of {count} rounds. Flat is at most {GROWTH} times the figure at a tenth.\n"
    );
    print!("{}", table(&lines));
    ensure!(!has_failed, "a job failed");
    Ok(())
}

fn start(testbed: &Testbed) -> Result<JobOutput> {
    let time = |command: &mut Command| {
        let start = Instant::now();
        ensure!(command.status()?.success(), "`true` failed");
        Ok(start.elapsed().as_secs_f64())
    };
    let added = |_| {
        let bare = time(&mut Command::new("true"))?;
        Ok(time(pair::softverbs_run(&testbed.softverbs).arg("true"))? - bare)
    };
    let added = median((0..50).map(added).collect::<Result<Vec<_>>>()?);
    Ok(JobOutput(format!("added {}", added.context("no rounds")?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_for_each_item_must_not_grow_with_the_job() {
        let cpu = &QPS[0];
        assert_eq!(cpu.judge(5.0, 6.0), "flat");
        assert_eq!(cpu.judge(5.0, 50.0), "flat: **missed**");
    }
}
