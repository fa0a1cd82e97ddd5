//! Notes about usage that is correct but slow.

use crate::check::draft::{Draft, Drafts};
use crate::check::program::{Call, Qp, QpId};
use crate::check::rule::{Rule, Severity};

/// A QP is contended if its posting thread changes this often within 100 times as many posts. Fewer
/// changes may only be a hand-over from one thread to another.
const CHANGES: u64 = 256;

pub(super) fn posted(out: &mut Drafts, call: &Call, qpn: QpId, qp: &mut Qp) {
    let (thread, changes) = &mut qp.poster;
    if qp.posted.is_multiple_of(100 * CHANGES) && *changes < CHANGES {
        *changes = 0;
    }
    if std::mem::replace(thread, call.thread) == call.thread {
        return;
    }
    *changes += 1;
    if *changes == CHANGES {
        out.add(
            Draft::new(
                Severity::Note,
                Rule::ContendedQueue,
                "threads take turns posting to one QP",
            )
            .blame(
                format!(
                    "the thread changed {CHANGES} times in {} posts to QP {qpn}",
                    qp.posted
                ),
                "posted",
                &call.site,
            )
            .hardware(
                "They share the QP's lock and its cache lines, so more threads do not post more.",
            )
            .help("give each thread a QP and a CQ of its own"),
        );
    }
}
