//! Calls that have to wait for another process, and say which if that takes long.

use std::fmt::Display;
use std::time::{Duration, Instant};

use softverbs_model::text::one;
use softverbs_model::{DeliveryError, Qpn};
use softverbs_os::identity::ProcessTag;
use softverbs_os::log;
use softverbs_os::wait::Backoff;

use super::Device;
use crate::arena::ProcessView;
use crate::arena::qp_context::ContextId;
use crate::arena::qp_guard::{self, Purpose, QpGuard};
use crate::runtime::events::EventSource;

/// How long a call waits for another process before it says so.
const LONG_WAIT: Duration = Duration::from_secs(1);

impl Device {
    /// Sleeps until `attempt` succeeds. If that takes long, says which process it waits for.
    pub(crate) fn wait_for<T>(
        &self,
        what: impl Display,
        mut attempt: impl FnMut() -> Result<T, Option<ProcessTag>>,
    ) -> T {
        let (mut backoff, since) = (Backoff::default(), Instant::now());
        let holder = loop {
            match attempt() {
                Ok(done) => return done,
                Err(Some(holder)) if since.elapsed() > LONG_WAIT => break holder,
                Err(_) => backoff.sleep(),
            }
        };
        let links = self.link_hooks.services();
        let who = links.map_or_else(|| "a peer".into(), |links| links.describe(holder));
        let text = format_args!(
            "{what} waits for {who}, which is in the middle of a request and not stopped; is it starved?"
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

    /// Waits until the program has acknowledged the events of an object, which is `what`.
    pub(crate) fn wait_for_acknowledgements(&self, source: &EventSource, what: &str) {
        let events = source.wait_until_acknowledged(LONG_WAIT);
        if events > 0 {
            let text = format!(
                "destroying {} waits for {events} unacknowledged events",
                one(what)
            );
            let wait = || source.wait_until_acknowledged(Duration::MAX);
            self.blocked(log::kind(("acknowledge", what)), text, wait);
        }
    }

    /// Runs the rest of a long wait, and says why, in the log and to `softverbs ps`.
    pub(crate) fn blocked<T>(&self, kind: u64, why: impl Display, wait: impl FnOnce() -> T) -> T {
        self.log().warn(kind, &why);
        self.view().header().about.while_blocked(why, wait)
    }

    /// Waits until no request is in progress on a context, or revokes one whose thread is stopped.
    /// One that begins later sees the state that the caller has set.
    pub(crate) fn lock_for_teardown<'a>(
        &self,
        view: ProcessView<'a>,
        id: ContextId,
        qpn: Qpn,
    ) -> Option<QpGuard<'a>> {
        let holder = || qp_guard::holder(&view, view.context(id)?, self.identity.tag());
        self.wait_for(format_args!("QP {qpn}"), || {
            match QpGuard::enter(view, id, Purpose::Teardown) {
                Err(DeliveryError::Busy) => Err(holder()),
                entered => Ok(entered.ok()),
            }
        })
    }
}
