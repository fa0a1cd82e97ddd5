//! The start of a trace as a ladder diagram in SVG: a line for each QP, a row for each step, and an arrow
//! for each message. Rows are evenly spaced, and their times stand in the margin.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::rc::Rc;

use softverbs_model::Status;
use softverbs_model::text::{counted, plain};
use softverbs_observe::trace::{Call, Item, Nanoseconds, Object, Opcode, Process, Step, Work};

use super::{Filter, Format};

const MOST_ROWS: usize = 200;
const MOST_LANES: usize = 8;

/// Sizes in pixels.
const ROW_HEIGHT: usize = 22;
const TOP: usize = 72;
const TIME_WIDTH: usize = 96;
const CHARACTER_WIDTH: usize = 7;
const LEAST_LANE_GAP: usize = 230;

const STYLE: &str = "text{font:12px 'DejaVu Sans',Verdana,sans-serif;fill:#1f2328}\
    .title{font-weight:bold}.time,.setup{fill:#59636e}.error{fill:#cf222e}.event{fill:#8250df}\
    .message{fill:#0969da}.lane{stroke:#afb8c1;stroke-width:2}\
    .arrow{stroke:#0969da;stroke-width:1.5;marker-end:url(#head)}.response{stroke-dasharray:5 3}";

#[derive(Default)]
pub struct Ladder {
    lanes: Vec<Lane>,
    rows: Vec<Row>,
    /// The steps that there was no room for.
    omitted: u64,
}

struct Lane {
    process: Rc<Process>,
    /// Events that come before a process's first QP share that QP's lane.
    qp: Option<Rc<Object>>,
}

struct Row {
    time: u64,
    lane: usize,
    /// A class of [`STYLE`].
    class: &'static str,
    text: String,
    link: Link,
}

enum Link {
    None,
    /// The row stands for this many receives that were posted one after the other.
    Receives(u64),
    /// A request is posted. A one-sided one has an arrow to this lane, where no row marks its arrival.
    Request {
        serial: u64,
        target: Option<usize>,
    },
    /// The row is the arrival of the request with this serial number.
    Arrival(u64),
    /// The row is the completion of the read or the atomic with this serial number.
    Response(u64),
}

impl Ladder {
    /// The lane of a QP. Other objects, such as SRQs and CM ids, use the first lane of their process.
    fn lane(&mut self, process: &Rc<Process>, object: Option<&Rc<Object>>) -> Option<usize> {
        let qp = object.filter(|it| it.qpn.is_some());
        let is_it = |lane: &Lane| match (&lane.qp, qp) {
            (Some(its), Some(qp)) => its.serial == qp.serial,
            _ => lane.process.index == process.index,
        };
        let at = self
            .lanes
            .iter()
            .position(is_it)
            .unwrap_or(self.lanes.len());
        if at == self.lanes.len() && at < MOST_LANES {
            self.lanes.push(Lane {
                process: process.clone(),
                qp: None,
            });
        }
        let lane = self.lanes.get_mut(at)?;
        lane.qp = lane.qp.take().or(qp.cloned());
        Some(at)
    }

    fn add(&mut self, call: &Call, item: &Item) {
        let is_receive =
            matches!(item, Item::Posted { work, .. } if work.wqe.opcode == Opcode::Receive);
        let has_room = self.rows.len() < MOST_ROWS;
        let lane = has_room
            .then(|| self.lane(&call.thread.process, item.object()))
            .flatten();
        let Some(lane) = lane else {
            self.omitted += 1;
            return;
        };
        let previous = self.rows.iter_mut().rfind(|row| row.lane == lane);
        if is_receive
            && let Some(Row {
                link: Link::Receives(count),
                text,
                ..
            }) = previous
        {
            *count += 1;
            *text = format!("post {count} × RECV");
            return;
        }
        let end = call.end.unwrap_or(call.start);
        let (time, class, text, link) = match item {
            Item::Posted { work, .. } if is_receive => {
                (work.time, "setup", request(work), Link::Receives(1))
            }
            Item::Posted { work, .. } => {
                let responder = work
                    .responder
                    .as_ref()
                    .filter(|_| !work.wqe.opcode.takes_receive());
                let target = responder.and_then(|qp| self.lane(&qp.process, Some(qp)));
                (
                    work.time,
                    "message",
                    request(work),
                    Link::Request {
                        serial: work.serial,
                        target,
                    },
                )
            }
            Item::Refused(work) => (work.time, "error", request(work) + ": refused", Link::None),
            Item::Completed(it) => {
                let what = it
                    .work
                    .as_ref()
                    .map_or("request".into(), |work| work.wqe.opcode.to_string());
                let fetch = it.work.as_ref().filter(|work| work.wqe.opcode.fetches());
                let link = it.sent.as_ref().map(|sent| Link::Arrival(sent.serial));
                let link = link
                    .or(fetch.map(|work| Link::Response(work.serial)))
                    .unwrap_or(Link::None);
                match it.cqe.operation() {
                    _ if it.cqe.status == Status::Flushed as u16 => {
                        (end, "setup", format!("{what} is flushed"), Link::None)
                    }
                    _ if it.cqe.status != 0 => (
                        end,
                        "error",
                        format!("{what} fails: {}", it.cqe.status_name()),
                        Link::None,
                    ),
                    Some(opcode) if opcode.is_receive() => (
                        end,
                        "message",
                        format!("RECV completes, {} B", it.cqe.len),
                        link,
                    ),
                    _ => (end, "done", format!("{what} completes"), link),
                }
            }
            Item::Moved { state, .. } => (end, "setup", format!("QP in {state}"), Link::None),
            Item::Event { name, .. } => (
                end,
                "event",
                name.replace("RDMA_CM_EVENT_", "CM: "),
                Link::None,
            ),
        };
        self.rows.push(Row {
            time,
            lane,
            class,
            text,
            link,
        });
    }

    fn draw(&mut self) -> Result<String, std::fmt::Error> {
        self.rows.sort_by_key(|row| row.time);
        // The first lane has its labels on its left, and the others on their right.
        let width_of = |lane| {
            let texts = self.rows.iter().filter(|row| row.lane == lane);
            texts
                .map(|row| row.text.chars().count())
                .max()
                .unwrap_or(0)
                .max(14)
                * CHARACTER_WIDTH
                + 24
        };
        let mut xs = vec![TIME_WIDTH + width_of(0)];
        for lane in 1..self.lanes.len() {
            let labels = if lane == 1 { 0 } else { width_of(lane - 1) };
            xs.push(xs[lane - 1] + labels.max(LEAST_LANE_GAP));
        }
        let y = |row: usize| TOP + row * ROW_HEIGHT;
        let bottom = y(self.rows.len());
        let (width, height) = (
            xs[xs.len() - 1] + width_of(xs.len() - 1),
            bottom + ROW_HEIGHT,
        );

        let mut svg = format!(
            "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" viewBox=\"0 0 {width} {height}\">\n\
             <style>{STYLE}</style>\n\
             <marker id=\"head\" viewBox=\"0 0 10 10\" refX=\"13\" refY=\"5\" markerWidth=\"6\" markerHeight=\"6\" orient=\"auto\">\
             <path d=\"M0 0L10 5L0 10z\" class=\"message\"/></marker>\n\
             <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n"
        );
        for (Lane { process, qp }, x) in self.lanes.iter().zip(&xs) {
            let host = process.host.as_ref().map(|host| format!("{host}, "));
            let qp = qp.as_ref().map(|qp| format!(", {qp}"));
            let subtitle = format!(
                "{}{}{}",
                host.unwrap_or_default(),
                process.pid,
                qp.unwrap_or_default()
            );
            label(&mut svg, [*x, 20], "middle", "title", &process.name)?;
            label(&mut svg, [*x, 38], "middle", "setup", &subtitle)?;
            line(&mut svg, [*x, TOP - ROW_HEIGHT], [*x, bottom], "lane")?;
        }
        self.draw_arrows(&mut svg, |lane, row| [xs[lane], y(row)])?;
        for (at, row) in self.rows.iter().enumerate() {
            let (x, y) = (xs[row.lane], y(at));
            let since = Nanoseconds(row.time - self.rows[at.saturating_sub(1)].time);
            label(
                &mut svg,
                [TIME_WIDTH - 16, y],
                "end",
                "time",
                &format!("+{since}"),
            )?;
            writeln!(
                svg,
                r#"<circle cx="{x}" cy="{y}" r="3.5" class="{}"/>"#,
                row.class
            )?;
            match row.lane {
                0 => label(&mut svg, [x - 12, y], "end", row.class, &row.text)?,
                _ => label(&mut svg, [x + 12, y], "start", row.class, &row.text)?,
            }
        }
        if self.omitted > 0 || self.rows.is_empty() {
            let text = match self.omitted {
                0 => "No QP was used.".into(),
                omitted => format!("Not shown: {}.", counted(omitted, "more step")),
            };
            label(
                &mut svg,
                [16, bottom + ROW_HEIGHT / 2],
                "start",
                "setup",
                &text,
            )?;
        }
        Ok(svg + "</svg>\n")
    }

    fn draw_arrows(
        &self,
        svg: &mut String,
        point: impl Fn(usize, usize) -> [usize; 2],
    ) -> std::fmt::Result {
        // The point from which the next arrow of each request starts.
        let mut starts = HashMap::new();
        for (at, row) in self.rows.iter().enumerate() {
            let here = point(row.lane, at);
            match row.link {
                Link::Request {
                    serial,
                    target: None,
                } => _ = starts.insert(serial, here),
                Link::Request {
                    serial,
                    target: Some(lane),
                } => {
                    let there = [point(lane, at)[0], here[1] + ROW_HEIGHT / 2];
                    line(svg, here, there, "arrow")?;
                    starts.insert(serial, there);
                }
                Link::Arrival(serial) | Link::Response(serial) => {
                    let class = if matches!(row.link, Link::Arrival(_)) {
                        "arrow"
                    } else {
                        "arrow response"
                    };
                    if let Some(start) = starts.get(&serial).filter(|start| start[0] != here[0]) {
                        line(svg, *start, here, class)?;
                    }
                }
                Link::None | Link::Receives(_) => {}
            }
        }
        Ok(())
    }
}

fn request(work: &Work) -> String {
    format!("post {}, {} B", work.wqe.opcode, work.wqe.len)
}

fn line(
    svg: &mut String,
    [x1, y1]: [usize; 2],
    [x2, y2]: [usize; 2],
    class: &str,
) -> std::fmt::Result {
    writeln!(
        svg,
        r#"<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" class="{class}"/>"#
    )
}

/// Writes text whose middle is at height `y`.
fn label(
    svg: &mut String,
    [x, y]: [usize; 2],
    anchor: &str,
    class: &str,
    text: &str,
) -> std::fmt::Result {
    // XML has no way to write the last two.
    let text = plain(text)
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    writeln!(
        svg,
        r#"<text x="{x}" y="{}" text-anchor="{anchor}" class="{class}">{text}</text>"#,
        y + 4
    )
}

impl Format for Ladder {
    fn take(&mut self, step: Step<'_>, filter: &Filter, _: &mut dyn Write) -> io::Result<()> {
        if let Step::Returned(call) = step {
            filter.items(call).for_each(|item| self.add(call, item));
        }
        Ok(())
    }

    fn finish(&mut self, _: &Filter, out: &mut dyn Write) -> io::Result<()> {
        out.write_all(self.draw().map_err(io::Error::other)?.as_bytes())
    }
}
