//! Joins the log of connections to this process, if the checker writes a report.

use std::sync::{Arc, OnceLock};

use crate::support::per_process::PerProcess;
use softverbs_observe::check::connections::ConnectionLog;
use softverbs_observe::check::options::Options;
use softverbs_observe::events::{self, Event, Reader};

static LOG: PerProcess<Arc<ConnectionLog>> = PerProcess::new();

/// Passes each event to the log of the current process. A forked child makes its own.
struct Logging(Options);

impl Reader for Logging {
    fn read(&self, event: &Event<'_>) {
        let report = || self.0.report_of(std::process::id()).unwrap_or_default();
        LOG.get_or_init(|_| ConnectionLog::new(report()))
            .read(event);
    }
}

pub fn start(options: &Options) {
    static READER: OnceLock<Logging> = OnceLock::new();
    if options.report.is_some() {
        events::subscribe(READER.get_or_init(|| Logging(options.clone())));
    }
}
