//! What `top` shows: the total, a row for each process, and the QPs of the selected one.

use std::collections::VecDeque;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, RenderDirection, Row, Sparkline, Table, TableState, Wrap};

use crate::live::Filter;
use crate::live::report::{Process, Qp, Report};
use crate::live::text::{self, QP_COLUMNS, scaled};
use softverbs_model::Qpn;
use softverbs_model::text::{counted, plain};

/// How many totals the graph keeps, which is more than any terminal has columns.
const HISTORY: usize = 1024;
/// The most remarks that are prepared for the screen.
const REMARKS: usize = 16;

/// A table's titles, and the order in which columns are dropped from a narrow window.
struct Columns(&'static [&'static str], &'static [&'static str]);

const PROCESSES: Columns = Columns(
    &[
        "PID", "NAME", "DEVICE", "STATE", "QPS", "STUCK", "POSTS/S", "SENT", "RECEIVED",
    ],
    &[
        "DEVICE", "QPS", "POSTS/S", "STATE", "STUCK", "RECEIVED", "NAME",
    ],
);
const QPS: Columns = Columns(
    &["POSTS/S", "SENT", "RECEIVED"],
    &[
        "TYPE", "LINK", "POSTS/S", "PEER", "RECEIVES", "SENDS", "RECEIVED", "STATE",
    ],
);

pub struct View<'a> {
    report: Report,
    filter: &'a Filter,
    /// The bytes sent each second, newest first.
    history: VecDeque<u64>,
    table: TableState,
}

fn rates(posts: f64, sent: f64, received: f64) -> [String; 3] {
    [
        scaled(posts, ""),
        scaled(sent, "B/s"),
        scaled(received, "B/s"),
    ]
}

fn process_rows(report: &Report) -> Vec<Vec<String>> {
    let row = |process: &Process| {
        let mut cells = vec![
            process.pid.to_string(),
            plain(&process.name),
            plain(&process.device),
            process.state.into(),
            process.qps.len().to_string(),
            process.stuck_count().to_string(),
        ];
        let posts = process.qps.iter().fold(0.0, |sum, qp| sum + qp.post_rate);
        cells.extend(rates(
            posts,
            process.sent.rates[0],
            process.received.rates[0],
        ));
        cells
    };
    let rows = report.processes.iter().map(row);
    [text::titles(PROCESSES.0)]
        .into_iter()
        .chain(rows)
        .collect()
}

/// Bytes or packets a second, over all processes.
fn total(report: &Report, at: usize) -> f64 {
    (report.processes.iter()).fold(0.0, |sum, process| sum + process.sent.rates[at])
}

fn summary(report: &Report) -> String {
    let processes = &report.processes;
    let qps: usize = processes.iter().map(|process| process.qps.len()).sum();
    let stuck: usize = processes.iter().map(Process::stuck_count).sum();
    let unreadable = match report.unreadable.len() {
        0 => String::new(),
        some => format!(", {some} unreadable"),
    };
    format!(
        "{} in {} packets/s; {}, {}, {stuck} stuck{unreadable}",
        scaled(total(report, 0), "B/s"),
        scaled(total(report, 1), ""),
        counted(processes.len() as u64, "device"),
        counted(qps as u64, "QP"),
    )
}

/// One update, for a pipe or a file.
pub fn lines(report: &Report, filter: &Filter) -> Vec<String> {
    match report.processes.is_empty() {
        true => vec![filter.no_match_message()],
        false => [vec![summary(report)], text::table(&process_rows(report))].concat(),
    }
}

impl<'a> View<'a> {
    pub fn new(report: Report, filter: &'a Filter) -> Self {
        Self {
            history: [total(&report, 0) as u64].into(),
            report,
            filter,
            table: TableState::new().with_selected(0),
        }
    }

    fn selected(&self) -> Option<&Process> {
        self.report.processes.get(self.table.selected()?)
    }

    /// The selection stays on its process while others come and go.
    pub fn update(&mut self, report: Report) {
        let is_selected = |it: &Process| {
            (self.selected()).is_some_and(|old| (old.pid, &old.device) == (it.pid, &it.device))
        };
        let row = report.processes.iter().position(is_selected);
        self.table.select(row.or(self.table.selected()));
        self.history.push_front(total(&report, 0) as u64);
        self.history.truncate(HISTORY);
        self.report = report;
        self.select(0);
    }

    pub fn select(&mut self, down: isize) {
        let row = self
            .table
            .selected()
            .unwrap_or(0)
            .saturating_add_signed(down);
        let last = self.report.processes.len().saturating_sub(1);
        self.table.select(Some(row.min(last)));
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>) {
        let height = frame.area().height;
        let from =
            |least: u16, rows: u16| Constraint::Length(if height >= least { rows } else { 0 });
        let listed = (self.report.processes.len().min(u16::MAX.into()) as u16).max(1);
        let for_processes = match height {
            ..10 => Constraint::Fill(1),
            _ => Constraint::Length(listed.min((height - 7) / 3) + 1),
        };
        let for_qps = if height < 10 {
            Constraint::Length(0)
        } else {
            Constraint::Fill(1)
        };
        let parts = [
            from(3, 1),
            from(20, 3),
            from(10, 1),
            for_processes,
            from(10, 1),
            for_qps,
            from(8, 1),
        ];
        let [top, graph, _, processes, _, qps, keys] = Layout::vertical(parts).areas(frame.area());

        frame.render_widget(summary(&self.report).bold(), top);
        let shown = self.history.iter().take(graph.width.into());
        let graph_of_totals = Sparkline::default()
            .data(shown)
            .direction(RenderDirection::RightToLeft);
        frame.render_widget(graph_of_totals.cyan(), graph);
        frame.render_widget("↑ ↓ choose a process   q quit".dim(), keys);
        let Some(process) = self.selected() else {
            return frame.render_widget(self.filter.no_match_message(), processes);
        };
        draw_qps(frame, qps, process);
        let troubled = self.report.processes.iter().map(|it| it.stuck_count() > 0);
        let table = fit(
            process_rows(&self.report),
            troubled,
            &PROCESSES,
            processes.width,
        );
        let table = table.row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(table, processes, &mut self.table);
    }
}

/// Draws the stuck QPs first, and then the busiest.
fn draw_qps(frame: &mut Frame<'_>, area: Rect, process: &Process) {
    let mut qps: Vec<&Qp> = process.qps.iter().collect();
    // Rates are rounded to a power of two, so that similar QPs do not swap places at each update.
    let pace = |qp: &Qp| ((qp.sent.rates[0] + qp.received.rates[0]) as u64).leading_zeros();
    qps.sort_by_key(|qp| (qp.stuck.is_empty(), qp.last_error.is_none(), pace(qp)));
    let of_qps = qps.iter().flat_map(|qp| {
        let remarks = qp.remarks().into_iter();
        remarks.map(|remark| format!("QP {} {remark}", Qpn::new(qp.qpn)))
    });
    let remarks: Vec<_> = of_qps.chain(process.remarks()).take(REMARKS).collect();
    // Wrapping at words can take a line more.
    let lines = |remark: &String| (remark.len() + 16).div_ceil(usize::from(area.width.max(1)));
    let wanted: usize = remarks.iter().map(lines).sum::<usize>() + usize::from(!remarks.is_empty());
    let room = usize::from(area.height) - wanted.min(usize::from(area.height) / 2);
    let rows = Constraint::Length(room.min(qps.len() + 1) as u16);
    let [above, below] = Layout::vertical([rows, Constraint::Fill(1)])
        .spacing(1)
        .areas(area);

    qps.truncate(room);
    let row = |qp: &&Qp| {
        let rates = rates(qp.post_rate, qp.sent.rates[0], qp.received.rates[0]);
        [qp.cells(), rates.into()].concat()
    };
    let titles = text::titles(&[&QP_COLUMNS[..], QPS.0].concat());
    let rows = [titles].into_iter().chain(qps.iter().map(row)).collect();
    let troubled = qps.iter().map(|qp| !qp.stuck.is_empty());
    frame.render_widget(fit(rows, troubled, &QPS, area.width), above);
    let remarks: Vec<_> = remarks.into_iter().map(Line::from).collect();
    frame.render_widget(
        Paragraph::new(remarks).wrap(Wrap { trim: true }).yellow(),
        below,
    );
}

/// A table of the columns that there is room for. The first row has the titles.
fn fit(
    mut rows: Vec<Vec<String>>,
    troubled: impl Iterator<Item = bool>,
    columns: &Columns,
    room: u16,
) -> Table<'static> {
    let widths = |rows: &[Vec<String>]| {
        // Rates keep the width of their longest value, so that columns stay in place.
        let least = |title: &String| {
            if ["SENT", "RECEIVED"].contains(&&**title) {
                9
            } else {
                0
            }
        };
        let widths = text::widths(rows).into_iter().zip(&rows[0]);
        Vec::from_iter(widths.map(|(width, title)| width.max(least(title)) as u16))
    };
    for title in columns.1 {
        if widths(&rows).iter().map(|width| width + 2).sum::<u16>() <= room.saturating_add(2) {
            break;
        }
        if let Some(at) = rows[0].iter().position(|other| other == title) {
            rows.iter_mut().for_each(|row| drop(row.remove(at)));
        }
    }
    let (widths, titles) = (widths(&rows), rows.remove(0));
    let rows = rows
        .into_iter()
        .zip(troubled)
        .map(|(cells, is_troubled)| match is_troubled {
            true => Row::new(cells).yellow(),
            false => Row::new(cells),
        });
    Table::new(rows, widths)
        .header(Row::new(titles).bold())
        .column_spacing(2)
}
