//! Runs the checker in a live process: passes events to the rules, and delivers their findings.
//!
//! Events arrive while the device's locks are held. Therefore nothing that may wait for the device,
//! the dynamic loader or a peer is done under the `rules` lock.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::draft::{Draft, Drafts};
use super::finding::{self, Finding, Stack};
use super::frames;
use super::options::Options;
use super::output::Output;
use super::peer_evidence::{PeerEvidence, PeerQuery, Topic, Verdict};
use super::peer_query::{self, QueryListener};
use super::program::{Call, Program};
use super::rule::Severity;
use super::rules::{self, events, lifetimes, stale};
use softverbs_model::trace::{CqStatus, Handle, ObjectKind, TraceEvent};
use softverbs_model::{AddressVector, QpType, Qpn};
use softverbs_os::pagemap::DepartedPages;
use softverbs_os::poller::Poller;
use softverbs_os::stack::CallSite;
use softverbs_os::symbols::Symbols;
use softverbs_os::{self as os, inspect, lock};

/// How often blocked threads and empty SRQs are examined, and repeat counts are written.
const TICK: Duration = Duration::from_millis(100);

/// Counts the objects created, to order their creation against changes of the memory map.
pub static EPOCH: AtomicU64 = AtomicU64::new(0);

/// What the checker needs from a device besides its trace events.
pub trait DeviceInspector: Sync {
    fn cq_status(&self, cq: Handle) -> Option<CqStatus>;
    /// Whether the address belongs to this host.
    fn is_local(&self, address: &AddressVector) -> bool;
}

pub struct CheckSession {
    options: &'static Options,
    device: &'static dyn DeviceInspector,
    /// The session of the process that forked this one. Another thread may have held its lock at
    /// the fork, so that lock must only be tried.
    parent: Option<&'static Self>,
    rules: Mutex<(Program, Drafts)>,
    symbols: Mutex<Symbols>,
    output: Mutex<Output>,
    /// The drafts left for the checker's thread to deliver, and a lock held during their delivery.
    deferred: (Mutex<Vec<(usize, Draft)>>, Mutex<()>),
    listener: QueryListener,
    poller: OnceLock<Option<Poller>>,
    has_errors: AtomicBool,
}

thread_local! {
    /// Whether this thread is already inside the checker.
    static BUSY: Cell<bool> = const { Cell::new(false) };
    /// The address of a session and this thread's cached id. A fork changes both.
    static THREAD: Cell<(usize, u32)> = const { Cell::new((0, 0)) };
    /// A peer's answer, fetched before the peer was told of its error and could exit.
    static PREFETCHED: RefCell<Option<(PeerQuery, Option<PeerEvidence<Stack>>)>> = const { RefCell::new(None) };
}

impl CheckSession {
    pub fn new(
        options: &'static Options,
        device: &'static dyn DeviceInspector,
        parent: Option<&'static Self>,
    ) -> Self {
        Self {
            options,
            device,
            parent,
            rules: Mutex::default(),
            symbols: Mutex::default(),
            output: Mutex::new(inspect::uncancelled(|| Output::new(options))),
            deferred: Default::default(),
            listener: QueryListener::default(),
            poller: OnceLock::new(),
            has_errors: AtomicBool::new(false),
        }
    }

    fn call(&self, site: CallSite) -> Call {
        let process = std::ptr::from_ref(self).addr();
        if THREAD.get().0 != process {
            THREAD.set((process, inspect::thread()));
        }
        Call {
            site,
            thread: THREAD.get().1,
            now: os::clock(),
            epoch: 0,
        }
    }

    /// Runs the rules on one event. Returns whether it raised or repeated a finding.
    pub fn observe(&'static self, event: &TraceEvent<'_>) -> bool {
        let mut call = self.call(if rules::needs_site(event) {
            CallSite::capture()
        } else {
            CallSite::default()
        });
        match *event {
            TraceEvent::Created { shape, .. } => {
                call.epoch = EPOCH.fetch_add(1, AcqRel);
                if let (ObjectKind::Qp { qpn, qp_type, .. }, Some(poller)) = (shape, self.start())
                    && qp_type != QpType::XrcReceive
                {
                    self.listener.open(qpn.block(), poller);
                }
            }
            TraceEvent::ResponderFailing { qpn, error } if !self.owns(qpn) => {
                if let Some(query) = Topic::of(&error).map(|topic| PeerQuery::new(qpn, topic)) {
                    let answer = inspect::uncancelled(|| self.ask(&query));
                    let _ = PREFETCHED.try_with(|slot| slot.replace(Some((query, answer))));
                }
            }
            _ => {}
        }
        let ancestors = std::iter::successors(self.parent, |session| session.parent);
        let inherited = |object| {
            let mut ancestors = ancestors.clone();
            ancestors.find_map(|session| session.rules.try_lock().ok()?.0.origin(object))
        };
        // These events come on the device's thread, for which a peer or the program is waiting with
        // a timeout. Delivery is slow, so it is left to the checker's thread.
        let is_urgent = match *event {
            TraceEvent::Overrun { .. } | TraceEvent::ResponderFailing { .. } => true,
            TraceEvent::StaleAccess { qpn, .. } => self.owns(qpn),
            _ => false,
        };
        let (is_explained, is_closed) = self.run(|program, drafts| {
            drafts.has_raised = false;
            rules::observe(program, drafts, &call, event, &inherited);
            if let Some(Some(poller)) = self.poller.get().filter(|_| is_urgent) {
                let undelivered = drafts.take_undelivered();
                if !undelivered.is_empty() {
                    lock(&self.deferred.0).extend(undelivered);
                    poller.set_alarm(Instant::now());
                }
            }
            (drafts.has_raised, program.contexts == 0)
        });
        if is_closed && matches!(event, TraceEvent::Destroyed(_)) {
            self.listener.close();
            self.write_counts();
        }
        is_explained
    }

    /// Records that registered pages have been unmapped, moved or discarded. MRs that were
    /// registered after `epoch` have the new pages, and are not affected.
    pub fn pages_departed(&self, all: &[DepartedPages], epoch: u64) {
        let call = Call {
            epoch,
            ..self.call(CallSite::capture_slowly())
        };
        self.run(|program, _| {
            for it in all {
                stale::pages_departed(program, &call, &it.pages, it.how, it.was_shared);
            }
        });
    }

    /// Records that a shared mapping has put an MR's own pages back at their addresses.
    pub fn pages_returned(&self, addresses: Range<u64>) {
        self.run(|program, _| stale::pages_returned(program, &addresses));
    }

    /// Called when the process exits. Leaks are not reported if there has been an error.
    pub fn finish(&self) {
        self.deliver_deferred();
        if !self.has_errors.load(Relaxed) {
            self.run(|program, drafts| lifetimes::exiting(program, drafts));
        }
        self.write_counts();
    }

    /// Takes the findings that have been kept in memory since the last call.
    pub fn take_findings(&self) -> Vec<Finding> {
        self.deliver_deferred();
        let kept = lock(&self.output).kept.as_mut().map(std::mem::take);
        kept.unwrap_or_default()
    }

    /// Clears all state after a device has been closed, so that the session can serve another.
    pub fn reset(&self) {
        self.take_findings();
        *lock(&self.rules) = Default::default();
    }

    /// Calls `rules` under the lock, and delivers the new findings after releasing it.
    fn run<T>(&self, rules: impl FnOnce(&mut Program, &mut Drafts) -> T) -> T {
        let (result, undelivered) = {
            let (program, drafts) = &mut *lock(&self.rules);
            (rules(program, drafts), drafts.take_undelivered())
        };
        for (number, draft) in undelivered {
            inspect::uncancelled(|| self.deliver(number, draft));
        }
        result
    }

    fn deliver_deferred(&self) {
        let _delivering = lock(&self.deferred.1);
        let deferred = std::mem::take(&mut *lock(&self.deferred.0));
        for (number, draft) in deferred {
            inspect::uncancelled(|| self.deliver(number, draft));
        }
    }

    fn deliver(&self, number: usize, mut draft: Draft) {
        let query = draft.query.take();
        let is_near =
            |address: &Option<AddressVector>| address.is_none_or(|to| self.device.is_local(&to));
        let evidence = query
            .filter(|(_, address)| is_near(address))
            .and_then(|(query, _)| match PREFETCHED.try_with(RefCell::take) {
                Ok(Some((asked, answer))) if asked == query => answer,
                _ => self.ask(&query),
            });
        let PeerEvidence {
            verdict,
            facts,
            stacks,
        } = evidence.unwrap_or_default();
        if verdict == Verdict::Dismissed {
            return;
        }
        let draft = verdict.amend(draft);
        let own = draft.stacks.into_iter().map(|call| self.stack(call));
        let finding = Finding {
            version: finding::VERSION,
            rule: draft.rule.name().into(),
            severity: draft.severity,
            message: draft.message,
            pid: std::process::id(),
            facts: [draft.facts, facts].concat(),
            stacks: own
                .chain(stacks)
                .filter(|stack| !stack.frames.is_empty())
                .collect(),
            hardware: draft.hardware,
            help: draft.help,
            count: 1,
        };
        let Some(mut finding) = self.options.policy.apply(finding) else {
            return;
        };
        let mut output = lock(&self.output);
        finding.count = lock(&self.rules).1.count(number);
        output.add(number, &finding);
        if finding.severity == Severity::Error {
            self.has_errors.store(true, Relaxed);
            if self.options.aborts {
                std::process::abort();
            }
        }
    }

    fn owns(&self, qpn: Qpn) -> bool {
        let program = &lock(&self.rules).0;
        program.block == Some(qpn.block()) || program.live_qp(qpn).is_some()
    }

    fn ask(&self, query: &PeerQuery) -> Option<PeerEvidence<Stack>> {
        if self.owns(query.qpn()) {
            Some(self.answer(query))
        } else {
            peer_query::ask(query)
        }
    }

    fn answer(&self, query: &PeerQuery) -> PeerEvidence<Stack> {
        let PeerEvidence {
            verdict,
            facts,
            stacks,
        } = lock(&self.rules).0.evidence_for(query);
        PeerEvidence {
            verdict,
            facts,
            stacks: stacks.into_iter().map(|call| self.stack(call)).collect(),
        }
    }

    fn stack(&self, (label, site): (String, CallSite)) -> Stack {
        let mut symbols = lock(&self.symbols);
        let all = (site.addresses().iter()).flat_map(|address| symbols.frames(*address));
        let frames = frames::of_program(all);
        Stack {
            label,
            pid: std::process::id(),
            frames,
        }
    }

    fn write_counts(&self) {
        let output = lock(&self.output);
        let counts = lock(&self.rules).1.take_counts();
        for (number, count) in counts {
            inspect::uncancelled(|| output.recount(number, count));
        }
    }

    /// Starts the checker's thread if it is not running yet.
    fn start(&'static self) -> Option<&'static Poller> {
        let start = || {
            let poller = Poller::new().ok()?;
            os::thread::spawn(|| {
                self.poller
                    .wait()
                    .as_ref()
                    .map_or((), |poller| self.run_thread(poller))
            })
            .ok()?;
            Some(poller)
        };
        self.poller.get_or_init(start).as_ref()
    }

    /// The body of the checker's thread.
    fn run_thread(&self, poller: &Poller) {
        BUSY.set(true);
        let mut next = Instant::now();
        loop {
            if Instant::now() >= next {
                self.tick();
                next = Instant::now() + TICK;
            }
            poller.set_alarm(next);
            self.deliver_deferred();
            poller.wait();
            self.listener.serve(|query| self.answer(query));
        }
    }

    fn tick(&self) {
        let awaited = events::awaited_cqs(&lock(&self.rules).0);
        let cq_statuses = awaited
            .into_iter()
            .filter_map(|cq| Some((cq, self.device.cq_status(cq)?)));
        let cq_statuses = cq_statuses.collect();
        self.run(|program, drafts| rules::tick(program, drafts, &cq_statuses));
        self.write_counts();
    }

    /// Runs `body` unless this thread is already inside the checker. That happens when the checker
    /// frees memory through the allocator hooks, or when a signal handler interrupts it.
    pub fn enter<T: Default>(body: impl FnOnce() -> T) -> T {
        if BUSY.replace(true) {
            return T::default();
        }
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        BUSY.set(false);
        result.unwrap_or_default()
    }
}
