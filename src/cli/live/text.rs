//! Numbers, names and tables for people to read.

use std::time::Duration;

use super::report::{Process, Qp};
use softverbs_model::Qpn;
use softverbs_model::text::plain;

/// Three digits and a decimal prefix, as in `1.25 GB`.
pub fn scaled(mut value: f64, unit: &str) -> String {
    let mut prefixes = ["", "k", "M", "G", "T", "P", "E"].as_slice();
    while value >= 999.5 && prefixes.len() > 1 {
        (value, prefixes) = (value / 1e3, &prefixes[1..]);
    }
    let decimals = match value {
        _ if prefixes[0].is_empty() => 0,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    let text = format!("{value:.decimals$} {}{unit}", prefixes[0]);
    text.trim_end().into()
}

pub fn span(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1} s", duration.as_secs_f64()),
        seconds @ 10..120 => format!("{seconds} s"),
        seconds @ 120..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

/// The lines of a table, with each column as wide as its widest cell.
pub fn table(rows: &[Vec<String>]) -> Vec<String> {
    let widths = widths(rows);
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths);
        let line: String = cells
            .map(|(cell, width)| format!("{cell:width$}  "))
            .collect();
        line.trim_end().into()
    };
    rows.iter().map(line).collect()
}

pub fn widths(rows: &[Vec<String>]) -> Vec<usize> {
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max();
    let columns = 0..rows.first().map_or(0, Vec::len);
    columns.filter_map(width).collect()
}

pub fn titles(titles: &[&str]) -> Vec<String> {
    titles.iter().map(|title| (*title).into()).collect()
}

/// The titles of [`Qp::cells`].
pub const QP_COLUMNS: [&str; 7] = ["QP", "TYPE", "STATE", "LINK", "PEER", "SENDS", "RECEIVES"];

impl Qp {
    pub fn cells(&self) -> Vec<String> {
        let peer = self.peer.as_ref().map(|peer| {
            let qpn = Qpn::new(peer.qpn);
            match (peer.pid, peer.address) {
                (Some(pid), _) => format!("{qpn} in {pid}"),
                (None, Some(address)) if self.link != Some("shm") => format!("{qpn} at {address}"),
                (None, _) => qpn.to_string(),
            }
        });
        let receives = self.receive_queue.as_ref().map(|queue| {
            let srq = queue.srq.map(|index| format!(" in SRQ {index}"));
            format!(
                "{}/{}{}",
                queue.posted,
                queue.capacity,
                srq.unwrap_or_default()
            )
        });
        vec![
            Qpn::new(self.qpn).to_string(),
            self.qp_type.clone(),
            self.state.clone(),
            self.link.unwrap_or("-").into(),
            peer.unwrap_or("-".into()),
            format!("{}/{}", self.send_queue.used, self.send_queue.capacity),
            receives.unwrap_or("-".into()),
        ]
    }

    /// One sentence for each cause of being stuck, and one for the last error.
    pub fn remarks(&self) -> Vec<String> {
        let stuck = (self.stuck.iter()).map(|cause| format!("stuck: {}", plain(&cause.text)));
        let error = self.last_error.iter().map(|error| {
            let ago = span(Duration::from_secs_f64(error.seconds_ago));
            format!("last error, {ago} ago: {}", plain(&error.text))
        });
        stuck.chain(error).collect()
    }
}

impl Process {
    /// What is wrong with its calls and its CQs.
    pub fn remarks(&self) -> Vec<String> {
        let calls = self.stuck.iter().map(|cause| ("a call".into(), cause));
        let cqs = self.cqs.iter();
        let cqs = cqs.flat_map(|cq| {
            cq.stuck
                .iter()
                .map(|cause| (format!("CQ {}", cq.cq), cause))
        });
        (calls.chain(cqs))
            .map(|(what, cause)| format!("{what} is stuck: {}", plain(&cause.text)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scaled_number_has_three_digits_also_where_it_rounds_up() {
        let texts = [0.0, 999.4, 999.6, 9_996.0, 99_960.0, 1.25e9].map(|value| scaled(value, "B"));
        assert_eq!(
            texts,
            ["0 B", "999 B", "1.00 kB", "10.0 kB", "100 kB", "1.25 GB"]
        );
    }
}
