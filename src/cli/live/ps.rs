//! `softverbs ps`.

use std::time::Duration;

use super::Filter;
use super::report::{Process, Qp, Report};
use super::snapshot::Snapshot;
use super::text::{self, QP_COLUMNS, scaled};
use crate::{Failure, print, say};
use softverbs_model::text::plain;

/// For how long a queue must stand still to count as stuck.
pub(super) const STUCK_AFTER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    filter: Filter,
    /// Show only what is stuck, and exit with 1 if anything is
    #[arg(long)]
    stuck: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(flags: &Flags) -> Result<i32, Failure> {
    let filter = &flags.filter;
    let mut report = observe(filter)?;
    let is_listed = |pid: u32| report.processes.iter().any(|process| process.pid == pid);
    let missing: Vec<_> = filter.pids.iter().filter(|pid| !is_listed(**pid)).collect();
    let nothing = match report.processes.is_empty() {
        true => filter.no_match_message(),
        false => "Nothing is stuck.".into(),
    };
    if flags.stuck {
        report.keep_stuck();
    }
    let output = if flags.json {
        serde_json::to_string(&report).expect("it has only text for keys") + "\n"
    } else {
        let mut parts = paragraphs(&report);
        if parts.is_empty() && missing.is_empty() {
            parts.push(nothing + "\n");
        }
        parts.join("\n")
    };
    print(output)?;
    for pid in &missing {
        if report.unreadable.iter().all(|it| it.pid != **pid) {
            let on = filter.on_fabric();
            say(format_args!(
                "no process {pid} of yours has a device open{on}"
            ));
        }
    }
    let found_stuck = flags.stuck && !report.processes.is_empty();
    Ok((found_stuck || !missing.is_empty()).into())
}

/// What `ps` would print for the processes of a job.
pub fn of_job(pids: Vec<u32>) -> Result<String, Failure> {
    let parts = match pids.is_empty() {
        true => Vec::new(),
        false => paragraphs(&observe(&Filter { pids, fabric: None })?),
    };
    Ok(match parts.is_empty() {
        true => "None of its processes has a device open.\n".into(),
        false => parts.join("\n"),
    })
}

/// Compares two snapshots of the processes.
fn observe(filter: &Filter) -> Result<Report, Failure> {
    let before = Snapshot::take(filter)?;
    if !(before.devices.is_empty() && before.unreadable.is_empty()) {
        std::thread::sleep(STUCK_AFTER);
    }
    Ok(Report::new(filter, &before, &Snapshot::take(filter)?))
}

/// One paragraph for each process.
fn paragraphs(report: &Report) -> Vec<String> {
    let unreadable = (report.unreadable.iter())
        .map(|it| format!("process {} cannot be read: {}\n", it.pid, it.text));
    report
        .processes
        .iter()
        .map(describe)
        .chain(unreadable)
        .collect()
}

fn describe(process: &Process) -> String {
    let on_host = (process.host.as_ref()).map_or(String::new(), |host| format!(" on {host}"));
    let mut title = format!(
        "process {} ({}){on_host}: {}",
        process.pid, process.name, process.device
    );
    if !process.fabric.is_empty() {
        title += &format!(" on fabric {}", process.fabric);
    }
    title += match process.state {
        "running" => "",
        "traced" => ", stopped in a debugger",
        _ => ", stopped",
    };
    let mut lines = vec![plain(&title)];
    if !process.qps.is_empty() {
        let titles = text::titles(&[&QP_COLUMNS[..], &["CQS", "SENT", "RECEIVED"]].concat());
        let rows: Vec<_> = [titles]
            .into_iter()
            .chain(process.qps.iter().map(cells))
            .collect();
        let remarks = [Vec::new()]
            .into_iter()
            .chain(process.qps.iter().map(Qp::remarks));
        for (line, remarks) in text::table(&rows).into_iter().zip(remarks) {
            lines.push(format!("  {line}"));
            lines.extend(remarks.iter().map(|remark| format!("    {remark}")));
        }
    }
    for id in &process.cm_ids {
        let peer = id.destination.map(|peer| format!(" with {peer}"));
        let (space, source, state) = (id.port_space, id.source, id.state);
        lines.push(format!(
            "  CM id on {source} ({space}){}: {state}",
            peer.unwrap_or_default()
        ));
        lines.extend(
            id.stuck
                .iter()
                .map(|cause| format!("    stuck: {}", cause.text)),
        );
    }
    lines.extend(process.remarks().iter().map(|remark| format!("  {remark}")));
    let counted = process
        .wire_counters
        .iter()
        .filter(|(_, count)| **count > 0);
    let counted: Vec<_> = counted
        .map(|(name, count)| format!("{name} {count}"))
        .collect();
    if !counted.is_empty() {
        lines.push(format!("  on the wire: {}", counted.join(", ")));
    }
    if lines.len() == 1 {
        lines.push("  no QPs".into());
    }
    lines.join("\n") + "\n"
}

fn cells(qp: &Qp) -> Vec<String> {
    let cqs = [
        qp.send_queue.cq,
        qp.receive_queue.as_ref().and_then(|queue| queue.cq),
    ];
    let mut cqs: Vec<_> = cqs.iter().flatten().map(u32::to_string).collect();
    cqs.dedup();
    let mut cells = qp.cells();
    cells.push(cqs.join(","));
    cells.extend([qp.sent, qp.received].map(|traffic| scaled(traffic.bytes as f64, "B")));
    cells
}
