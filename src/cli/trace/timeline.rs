//! The trace in the Trace Event format, which Perfetto and `chrome://tracing` open.
//!
//! It is the format's JSON array, with one event on each line. Readers accept that without its closing
//! bracket, so the file is usable at any moment.

use std::collections::HashSet;
use std::io::{self, Write};

use serde_json::{Value, json};
use softverbs_observe::trace::{Call, Completed, Item, Opcode, Step, Thread, Work};

use super::{Filter, Format};

pub struct Timeline {
    start: u64,
    is_empty: bool,
    /// The threads that have been named, by their process's index and their id.
    named: HashSet<(usize, u32)>,
    line: Vec<u8>,
}

/// The members that every event has, and `more`.
#[derive(serde::Serialize)]
struct Event<'a> {
    ph: &'static str,
    name: &'a str,
    /// Microseconds.
    ts: f64,
    pid: u32,
    tid: u32,
    #[serde(flatten)]
    more: Value,
}

fn microseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e3
}

impl Timeline {
    pub fn new(start: u64) -> Self {
        Self {
            start,
            is_empty: true,
            named: HashSet::new(),
            line: Vec::new(),
        }
    }
}

struct Writer<'a> {
    timeline: &'a mut Timeline,
    out: &'a mut dyn Write,
}

impl Writer<'_> {
    fn event(
        &mut self,
        phase: &'static str,
        name: &str,
        thread: &Thread,
        time: u64,
        more: Value,
    ) -> io::Result<()> {
        let process = &thread.process;
        if self.timeline.named.insert((process.index, thread.id)) {
            let host = process.host.as_ref().map(|host| format!(" on {host}"));
            let title = process.name.clone() + &host.unwrap_or_default();
            self.event(
                "M",
                "process_name",
                thread,
                0,
                json!({"args": {"name": title}}),
            )?;
            self.event(
                "M",
                "thread_name",
                thread,
                0,
                json!({"args": {"name": thread.name}}),
            )?;
        }
        let Timeline {
            start,
            is_empty,
            line,
            ..
        } = &mut *self.timeline;
        let event = Event {
            ph: phase,
            name,
            ts: microseconds(time.saturating_sub(*start)),
            pid: process.pid,
            tid: thread.id,
            more,
        };
        line.clear();
        line.extend(if std::mem::take(is_empty) {
            b"[\n"
        } else {
            b",\n"
        });
        serde_json::to_writer(&mut *line, &event)?;
        self.out.write_all(line)
    }

    fn call(&mut self, call: &Call, filter: &Filter) -> io::Result<()> {
        let (thread, end) = (&call.thread, call.end.unwrap_or(call.start));
        let mut args =
            json!({"arguments": call.arguments().to_string(), "result": call.result().to_string()});
        let taken: Vec<_> = filter.items(call).filter_map(Item::line).collect();
        if !taken.is_empty() {
            args["took"] = taken.into();
        }
        match call.duration() {
            Some(duration) => {
                let more = json!({"cat": "call", "dur": microseconds(duration.0), "args": args});
                self.event("X", &call.function, thread, call.start, more)?;
            }
            None => self.event(
                "B",
                &call.function,
                thread,
                call.start,
                json!({"cat": "call", "args": args}),
            )?,
        }
        for item in filter.items(call) {
            match item {
                Item::Posted { work, depth } => self.depth(work, work.time, *depth)?,
                Item::Completed(completed) => self.completed(completed, thread, end)?,
                Item::Event { name, .. } => {
                    self.event("i", name, thread, end, json!({"cat": "event", "s": "t"}))?
                }
                Item::Refused(_) | Item::Moved { .. } => {}
            }
        }
        Ok(())
    }

    fn completed(&mut self, completed: &Completed, poller: &Thread, end: u64) -> io::Result<()> {
        for work in &completed.unsignaled {
            self.span(work, end, "unsignaled")?;
        }
        if let Some(work) = &completed.work {
            self.span(work, end, &completed.cqe.status_name())?;
            self.depth(work, end, completed.depth)?;
        }
        if let Some(sent) = &completed.sent {
            // Each end of a flow attaches to the slice that encloses its time.
            let (from, to) = (sent.time.saturating_add(1), end.saturating_sub(1));
            self.event(
                "s",
                "message",
                &sent.thread,
                from,
                json!({"cat": "message", "id": sent.serial}),
            )?;
            self.event(
                "f",
                "message",
                poller,
                to,
                json!({"cat": "message", "id": sent.serial, "bp": "e"}),
            )?;
        }
        Ok(())
    }

    /// Requests overlap without nesting, so they are async events. Viewers give each name a track.
    fn span(&mut self, work: &Work, end: u64, status: &str) -> io::Result<()> {
        let name = format!("{} {}", work.queue, work.wqe.opcode);
        let id = json!({"local": format!("{:#x}", work.serial)});
        let args = json!({"request": work.to_string(), "status": status});
        self.event(
            "b",
            &name,
            &work.thread,
            work.time,
            json!({"cat": "request", "id2": id, "args": args}),
        )?;
        self.event(
            "e",
            &name,
            &work.thread,
            end,
            json!({"cat": "request", "id2": id}),
        )
    }

    fn depth(&mut self, work: &Work, time: u64, depth: usize) -> io::Result<()> {
        let kind = if work.wqe.opcode == Opcode::Receive {
            "receive"
        } else {
            "send"
        };
        let name = format!("{} {kind} queue", work.queue);
        self.event(
            "C",
            &name,
            &work.thread,
            time,
            json!({"args": {"depth": depth}}),
        )
    }
}

impl Format for Timeline {
    fn take(&mut self, step: Step<'_>, filter: &Filter, out: &mut dyn Write) -> io::Result<()> {
        let mut writer = Writer {
            timeline: self,
            out,
        };
        match step {
            Step::Returned(call) if filter.shows(call) => writer.call(call, filter),
            Step::Entered(_) | Step::Returned(_) => Ok(()),
            Step::EmptyPolls(polls) => {
                let duration = microseconds(polls.end.saturating_sub(polls.start));
                let more = json!({"cat": "call", "dur": duration, "args": {"cq": polls.cqs, "count": polls.count}});
                writer.event("X", "empty polls", &polls.thread, polls.start, more)
            }
            Step::Abandoned { work, time } => {
                writer.span(work, time, "not completed")?;
                writer.depth(work, time, 0)
            }
            Step::Gap { thread, time } => writer.event(
                "i",
                "calls are missing",
                thread,
                time,
                json!({"cat": "gap", "s": "t"}),
            ),
        }
    }

    fn finish(&mut self, _: &Filter, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(if self.is_empty { b"[]\n" } else { b"\n]\n" })
    }
}
