//! What a job's processes last did in the verbs, for a crash or a timeout.

use std::fmt::Write;
use std::io;

use softverbs_model::text::counted;
use softverbs_observe::check::frames;
use softverbs_observe::check::render::Style;
use softverbs_observe::trace::{Collector, History, Item, Nanoseconds, Past, Waiting};
use softverbs_os::symbols::Symbols;

/// The most crashed processes that are shown. A launcher kills all ranks when one has crashed.
const CRASHES: usize = 4;

/// When a step was over, or if it never was, when it began.
fn time(past: &Past) -> u64 {
    match past {
        Past::Call(call) => call.end.unwrap_or(call.start),
        Past::EmptyPolls(polls) => polls.end,
    }
}

/// The processes that have ended without exiting, in the order in which they fell silent.
pub fn of_crashes(collector: &Collector) -> String {
    let mut crashed: Vec<_> = collector
        .crashed()
        .filter(|it| !it.last.is_empty())
        .collect();
    crashed.sort_by_key(|history| history.last.back().map(time));
    let now = softverbs_os::clock();
    let mut text = String::new();
    for history in crashed.iter().take(CRASHES) {
        let process = &history.process;
        let _ = writeln!(
            text,
            "softverbs: {process} crashed or was killed. Its last calls were:"
        );
        text += &calls(history, now);
    }
    if crashed.len() > CRASHES {
        let _ = writeln!(
            text,
            "softverbs: {} more crashed or were killed.",
            crashed.len() - CRASHES
        );
    }
    text
}

/// Where each thread of the running processes waits, and what each process has called last.
pub fn of_running(collector: &Collector) -> String {
    let (now, mut symbols) = (softverbs_os::clock(), Symbols::default());
    let mut text = String::new();
    for (history, threads) in collector.running() {
        let _ = writeln!(text, "\n{}:", history.process);
        if threads.is_empty() {
            text += "  No thread is in a verbs call, or is polling.\n";
        }
        for waiting in &threads {
            text += &wait(waiting, history.process.pid, now, &mut symbols);
        }
        if !history.last.is_empty() {
            text += "  Its last calls were:\n";
            text += &calls(history, now);
        }
    }
    text
}

fn wait(waiting: &Waiting, pid: u32, now: u64, symbols: &mut Symbols) -> String {
    let since = |time| Nanoseconds(now.saturating_sub(time));
    let what = match &waiting.state {
        Past::Call(call) => {
            let (thread, function, arguments) = (call.thread.id, &call.function, call.arguments());
            format!(
                "Thread {thread} has been in {function}({arguments}) for {}",
                since(call.start)
            )
        }
        Past::EmptyPolls(polls) => format!(
            "Thread {} has polled {} in vain for {}: {}, most recently {} ago",
            polls.thread.id,
            polls.cqs,
            since(polls.start),
            counted(polls.count, "time"),
            since(polls.end),
        ),
    };
    let stack = frames::of_program(symbols.frames_of_process(pid, &waiting.stack).into_iter());
    let rows = Style::of(&io::stderr()).stack(&stack);
    let rows = rows.iter().map(|row| format!("    {row}\n"));
    format!("  {what}.\n") + &rows.collect::<String>()
}

fn calls(history: &History, now: u64) -> String {
    let mut text = String::new();
    for past in &history.last {
        let ago = format!("{} ago", Nanoseconds(now.saturating_sub(time(past))));
        let (thread, lines) = match past {
            Past::Call(call) => {
                let taken = call
                    .items
                    .iter()
                    .filter_map(Item::line)
                    .map(|line| format!("  {line}"));
                (
                    &call.thread,
                    [call.to_string()].into_iter().chain(taken).collect(),
                )
            }
            Past::EmptyPolls(polls) => (&polls.thread, vec![polls.to_string()]),
        };
        for line in lines {
            let _ = writeln!(text, "    {ago:>11}  thread {}  {line}", thread.id);
        }
    }
    text
}
