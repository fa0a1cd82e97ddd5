//! The trace as lines, in the style of strace.
//!
//! A call's line stands at the time when the call began, and so is held back until the call returns. Its
//! completions and events have lines of their own, at the time when it returned.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::io::{self, Write};
use std::rc::Rc;

use softverbs_observe::trace::{Call, Collector, Item, Nanoseconds, Step, Thread};

use super::{Filter, Format};

/// A call is shown as unfinished once it has taken this many nanoseconds, or has held up this many lines.
const LONGEST_CALL: u64 = 200_000_000;
const MOST_HELD: usize = 10_000;

pub struct Lines {
    start: u64,
    /// The lines that have not been written, by their numbers. That of an open call has no text yet.
    held: BTreeMap<u64, Option<String>>,
    count: u64,
    /// The number of each open call's line, by the call's serial number.
    open: HashMap<u64, u64>,
    /// The indexes of the processes that have been introduced.
    known: HashSet<usize>,
}

impl Lines {
    pub fn new(start: u64) -> Self {
        Self {
            start,
            held: BTreeMap::new(),
            count: 0,
            open: HashMap::new(),
            known: HashSet::new(),
        }
    }

    fn line(&self, time: u64, thread: &Thread, depth: usize, text: impl Display) -> String {
        let time = time.saturating_sub(self.start);
        let (seconds, nanoseconds) = (time / 1_000_000_000, time % 1_000_000_000);
        let (pid, id, indent) = (thread.process.pid, thread.id, 2 * depth);
        format!(
            "{seconds}.{nanoseconds:09} {pid}/{id} {:indent$}{text}\n",
            ""
        )
    }

    fn hold(&mut self, text: Option<String>) -> u64 {
        self.count += 1;
        self.held.insert(self.count, text);
        self.count
    }

    fn add(&mut self, time: u64, thread: &Rc<Thread>, depth: usize, text: impl Display) {
        self.introduce(time, thread);
        self.hold(Some(self.line(time, thread, depth, text)));
    }

    fn introduce(&mut self, time: u64, thread: &Rc<Thread>) {
        if self.known.insert(thread.process.index) {
            self.add(time, thread, 0, format_args!("--- {} ---", thread.process));
        }
    }

    fn returned(&mut self, call: &Call, filter: &Filter) {
        let (thread, number) = (&call.thread, self.open.remove(&call.serial));
        if !filter.shows(call) {
            number.map(|number| self.held.remove(&number));
            return;
        }
        match (number, call.end.zip(call.duration())) {
            (Some(number), _) => {
                _ = self.held.insert(
                    number,
                    Some(self.line(call.start, thread, call.depth, call)),
                )
            }
            (None, Some((end, duration))) => {
                let (function, result) = (&call.function, call.result());
                self.add(
                    end,
                    thread,
                    call.depth,
                    format_args!("<{function} resumed> = {result} <{duration}>"),
                );
            }
            (None, None) => {}
        }
        let end = call.end.unwrap_or(call.start);
        for item in filter.items(call) {
            let age = match item {
                Item::Completed(completed) => completed
                    .work
                    .as_ref()
                    .map(|work| end.saturating_sub(work.time)),
                _ => None,
            };
            let age = age.map(|age| format!(" <{} since its post>", Nanoseconds(age)));
            if let Some(text) = item.line() {
                self.add(end, thread, call.depth + 1, text + &age.unwrap_or_default());
            }
        }
    }

    /// Writes the lines up to the first open call.
    fn release(&mut self, out: &mut dyn Write) -> io::Result<()> {
        while let Some(first) = self.held.first_entry().filter(|it| it.get().is_some()) {
            out.write_all(first.remove().unwrap_or_default().as_bytes())?;
        }
        Ok(())
    }
}

impl Format for Lines {
    fn take(&mut self, step: Step<'_>, filter: &Filter, out: &mut dyn Write) -> io::Result<()> {
        match step {
            Step::Entered(call) => {
                self.introduce(call.start, &call.thread);
                let number = self.hold(None);
                self.open.insert(call.serial, number);
            }
            Step::Returned(call) => self.returned(call, filter),
            Step::EmptyPolls(polls) => self.add(polls.end, &polls.thread, 0, polls),
            Step::Gap { thread, time } => {
                self.add(time, thread, 0, "--- calls are missing here ---")
            }
            Step::Abandoned { .. } => {}
        }
        self.release(out)
    }

    fn tick(
        &mut self,
        collector: &Collector,
        filter: &Filter,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let now = softverbs_os::clock();
        for call in collector.open_calls() {
            let is_late =
                now.saturating_sub(call.start) > LONGEST_CALL || self.held.len() > MOST_HELD;
            if is_late && let Some(number) = self.open.remove(&call.serial) {
                let text = format!("{}({}) <unfinished>", call.function, call.arguments());
                match filter.shows(call) {
                    true => self.held.insert(
                        number,
                        Some(self.line(call.start, &call.thread, call.depth, text)),
                    ),
                    false => self.held.remove(&number),
                };
            }
        }
        self.release(out)
    }

    fn finish(&mut self, _: &Filter, out: &mut dyn Write) -> io::Result<()> {
        self.release(out)
    }
}
