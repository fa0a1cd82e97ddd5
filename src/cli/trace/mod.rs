//! `softverbs trace`: runs a command, and shows its verbs calls as lines, a summary, a timeline or a
//! diagram.

mod filter;
mod ladder;
mod lines;
mod summary;
mod timeline;

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use clap::ValueHint;
use softverbs_model::text::counted;
use softverbs_observe::trace::{Collector, Mode, Step};

use self::filter::Filter;
use self::ladder::Ladder;
use self::lines::Lines;
use self::summary::Summary;
use self::timeline::Timeline;
use crate::environment::Environment;
use crate::job::{self, Observer, Requirement};
use crate::run::RunFlags;
use crate::variables::Variables;
use crate::{Failure, say};

#[derive(clap::Args)]
#[command(next_help_heading = "Trace options")]
pub struct TraceFlags {
    /// Write to this file instead of stderr: a timeline for Perfetto if its name ends in .json, a ladder
    /// diagram if it ends in .svg, and otherwise the lines; repeatable
    #[arg(long, short, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: Vec<PathBuf>,
    /// Print counts, times and percentiles at the end, instead of the lines
    #[arg(long)]
    summary: bool,
    #[command(flatten)]
    filter: Filter,
}

/// One way to show a trace. It writes whole lines, so that a file is usable if we are killed.
trait Format {
    /// `filter` has let the step through, but may reject some of a call's items.
    fn take(&mut self, step: Step<'_>, filter: &Filter, out: &mut dyn Write) -> io::Result<()>;

    /// Called between batches of steps, while the job runs.
    fn tick(&mut self, _: &Collector, _: &Filter, _: &mut dyn Write) -> io::Result<()> {
        Ok(())
    }

    fn finish(&mut self, filter: &Filter, out: &mut dyn Write) -> io::Result<()>;
}

struct Output {
    format: Box<dyn Format>,
    /// This is `None` for stderr.
    path: Option<PathBuf>,
    file: BufWriter<Box<dyn Write>>,
    /// After the first error nothing more is written.
    result: io::Result<()>,
}

impl Output {
    fn new(format: Box<dyn Format>, path: Option<&Path>) -> Result<Self, Failure> {
        let refuse =
            |path, error| Failure::Input(format!("cannot write the trace {path:?}: {error}"));
        let file: Box<dyn Write> = match path {
            Some(path) => Box::new(File::create(path).map_err(|error| refuse(path, error))?),
            None => Box::new(io::stderr()),
        };
        Ok(Self {
            format,
            path: path.map(PathBuf::from),
            file: BufWriter::with_capacity(64 << 10, file),
            result: Ok(()),
        })
    }

    fn write(&mut self, write: impl FnOnce(&mut dyn Format, &mut dyn Write) -> io::Result<()>) {
        if self.result.is_ok() {
            self.result = write(&mut *self.format, &mut self.file);
        }
    }
}

struct Trace<'a> {
    outputs: Vec<Output>,
    filter: &'a Filter,
    mode: Mode,
    shows_lines: bool,
}

impl Observer for Trace<'_> {
    fn mode(&self) -> Option<Mode> {
        Some(self.mode)
    }

    fn shows_every_call(&self) -> bool {
        self.shows_lines
    }

    fn take(&mut self, step: Step<'_>) {
        if self.filter.takes(step) {
            for output in &mut self.outputs {
                output.write(|format, out| format.take(step, self.filter, out));
            }
        }
    }

    fn tick(&mut self, collector: Option<&Collector>) {
        for (output, collector) in self.outputs.iter_mut().zip(collector.into_iter().cycle()) {
            output.write(|format, out| {
                format
                    .tick(collector, self.filter, out)
                    .and_then(|()| out.flush())
            });
        }
    }
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension()
        .is_some_and(|it| it.eq_ignore_ascii_case(extension))
}

impl TraceFlags {
    /// Only a timeline is worth a loss of calls. Its purpose is the program's timing, which waiting would
    /// change, and the other formats are to be complete.
    fn mode(&self) -> Mode {
        let is_drawing = |path: &PathBuf| has_extension(path, "json") || has_extension(path, "svg");
        match !self.summary && !self.output.is_empty() && self.output.iter().all(is_drawing) {
            true => Mode::Lossy,
            false => Mode::Complete,
        }
    }

    fn shows_lines(&self) -> bool {
        self.output.is_empty() && !self.summary
    }

    fn outputs(&self) -> Result<Vec<Output>, Failure> {
        let start = softverbs_os::clock();
        let mut outputs = Vec::new();
        for (at, path) in self.output.iter().enumerate() {
            let format: Box<dyn Format> = match path {
                _ if self.output[..at].contains(path) => continue,
                _ if has_extension(path, "json") => Box::new(Timeline::new(start)),
                _ if has_extension(path, "svg") => Box::new(Ladder::default()),
                _ => Box::new(Lines::new(start)),
            };
            outputs.push(Output::new(format, Some(path))?);
        }
        if self.summary {
            outputs.push(Output::new(Box::new(Summary::default()), None)?);
        } else if self.shows_lines() {
            outputs.push(Output::new(Box::new(Lines::new(start)), None)?);
        }
        Ok(outputs)
    }
}

pub fn run(run: &RunFlags, flags: &TraceFlags) -> Result<i32, Failure> {
    let environment = Environment::prepare(&run.device, &Variables::default(), None)?;
    let mut trace = Trace {
        outputs: flags.outputs()?,
        filter: &flags.filter,
        mode: flags.mode(),
        shows_lines: flags.shows_lines(),
    };
    let mut child = environment.command(&run.command);
    let finished = job::watch(&run.job, Requirement::None, &mut child, &mut trace)?;

    let mut failure = None;
    for mut output in trace.outputs {
        output.write(|format, out| format.finish(&flags.filter, out).and_then(|()| out.flush()));
        if let (Some(path), Err(error)) = (output.path, output.result) {
            failure = failure.or(Some(Failure::Write(path, error)));
        }
    }
    let census = finished.census();
    if census.lost_calls > 0 {
        let lost = counted(census.lost_calls, "call");
        say(format_args!(
            "the trace lacks {lost}, which came faster than they could be written"
        ));
    }
    match census.processes {
        0 => say("no process opened a device"),
        _ => flags.filter.unused().for_each(say),
    }
    finished.complain();
    failure.map_or_else(|| Ok(finished.end()), Err)
}
