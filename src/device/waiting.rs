//! Calls that have to wait for another process, and say which if that takes long.

use std::fmt::Display;
use std::time::{Duration, Instant};

use super::Device;
use super::arena::ProcessView;
use super::arena::qp_guard::{self, QpGuard};
use crate::model::{Qpn, Refusal};
use crate::os::arena::Line;
use crate::os::holder::{Held, Holder, Lock};
use crate::os::log;
use crate::os::wait::Backoff;

/// How long a call waits for another process before it says so.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl Device {
    /// Sleeps until `attempt` succeeds. If that takes long, says which process it waits for.
    pub(super) fn wait_for<T>(
        &self,
        what: impl Display,
        mut attempt: impl FnMut() -> Result<T, Option<Holder>>,
    ) -> T {
        let (mut backoff, since) = (Backoff::default(), Instant::now());
        let holder = loop {
            match attempt() {
                Ok(done) => return done,
                Err(Some(holder)) if since.elapsed() > LONG_WAIT => break holder,
                Err(_) => backoff.sleep(),
            }
        };
        let who = self.fabric.describe(holder);
        let text = format_args!(
            "{what} waits for {who}, which is in the middle of a request; is it stopped?"
        );
        self.blocked(log::kind(("wait", holder.0)), text, || {
            loop {
                match attempt() {
                    Ok(done) => return done,
                    Err(_) => backoff.sleep(),
                }
            }
        })
    }

    /// Runs the rest of a long wait, and says why, in the log and to `softverbs ps`.
    pub(super) fn blocked<T>(&self, kind: u64, why: impl Display, wait: impl FnOnce() -> T) -> T {
        self.log().warn(kind, &why);
        self.host().header().about.while_blocked(why, wait)
    }

    /// Waits until no request is in progress on a slot. One that begins later sees the state that
    /// the caller has set.
    pub(super) fn wait_for_lane<'a>(
        &self,
        host: ProcessView<'a>,
        line: Line,
        qpn: Qpn,
    ) -> Option<QpGuard<'a>> {
        self.wait_for(format_args!("QP {qpn}"), || {
            match QpGuard::enter(host, line) {
                Err(Refusal::Busy) => Err(qp_guard::holder(host, line)),
                entered => Ok(entered.ok()),
            }
        })
    }

    /// Waits for the lock of one of our SRQs or CQs.
    pub(super) fn take_as_owner<'a>(&self, what: &str, lock: &'a Lock) -> Held<'a> {
        let host = self.host();
        self.wait_for(what, || {
            qp_guard::take_inner(host, lock, qp_guard::OWNER)
                .map_err(|_| lock.holder().and_then(|line| qp_guard::holder(host, line)))
        })
    }
}
