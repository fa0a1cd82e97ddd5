//! The checker in a running process: it feeds the rules, and delivers what they find.
//!
//! Events come under the device's locks. So nothing that may wait for the device, the loader or a
//! peer is done under the lock of the rules.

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

/// How often the rules look at threads that are asleep, and counts are written.
const TICK: Duration = Duration::from_millis(100);

/// Grows with each object that is created.
pub static EPOCH: AtomicU64 = AtomicU64::new(0);

/// The little that the checker needs of a device, beyond the stream.
pub trait DeviceInspector: Sync {
    fn cq_status(&self, cq: Handle) -> Option<CqStatus>;
    /// Whether the address leads to this host.
    fn is_local(&self, address: &AddressVector) -> bool;
}

pub struct CheckSession {
    options: &'static Options,
    probe: &'static dyn DeviceInspector,
    /// That of the process that forked this one. Its lock may be held for ever.
    parent: Option<&'static Self>,
    rules: Mutex<(Program, Drafts)>,
    symbols: Mutex<Symbols>,
    output: Mutex<Output>,
    /// Findings that the checker's thread is to deliver, and the lock that is held meanwhile.
    deferred: (Mutex<Vec<(usize, Draft)>>, Mutex<()>),
    desk: QueryListener,
    poller: OnceLock<Option<Poller>>,
    has_errors: AtomicBool,
}

thread_local! {
    /// Whether the thread is in the checker.
    static BUSY: Cell<bool> = const { Cell::new(false) };
    /// The thread's id, with the process that it was asked in.
    static THREAD: Cell<(usize, u32)> = const { Cell::new((0, 0)) };
    /// An answer that was fetched just before the peer learned of its error.
    static PREFETCHED: RefCell<Option<(PeerQuery, Option<PeerEvidence<Stack>>)>> = const { RefCell::new(None) };
}

impl CheckSession {
    pub fn new(
        options: &'static Options,
        probe: &'static dyn DeviceInspector,
        parent: Option<&'static Self>,
    ) -> Self {
        Self {
            options,
            probe,
            parent,
            rules: Mutex::default(),
            symbols: Mutex::default(),
            output: Mutex::new(inspect::uncancelled(|| Output::new(options))),
            deferred: Default::default(),
            desk: QueryListener::default(),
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

    /// Takes the next event. Says whether a finding explains it.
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
                    self.desk.open(qpn.block(), poller);
                }
            }
            TraceEvent::ResponderFailing { qpn, error: fault } if !self.owns(qpn) => {
                if let Some(question) = Topic::of(&fault).map(|topic| PeerQuery::new(qpn, topic)) {
                    let answer = inspect::uncancelled(|| self.ask(&question));
                    let _ = PREFETCHED.try_with(|slot| slot.replace(Some((question, answer))));
                }
            }
            _ => {}
        }
        let ancestors = std::iter::successors(self.parent, |session| session.parent);
        let inherited = |object| {
            let mut ancestors = ancestors.clone();
            ancestors.find_map(|session| session.rules.try_lock().ok()?.0.origin(object))
        };
        // These come on the device's thread, which a peer or the program is waiting for with a timer.
        let is_urgent = match *event {
            TraceEvent::Overrun { .. } | TraceEvent::ResponderFailing { .. } => true,
            TraceEvent::StaleAccess { qpn, .. } => self.owns(qpn),
            _ => false,
        };
        let (is_explained, is_closed) = self.run(|program, drafts| {
            drafts.has_raised = false;
            rules::observe(program, drafts, &call, event, &inherited);
            if let Some(Some(poller)) = self.poller.get().filter(|_| is_urgent) {
                let fresh = drafts.take_fresh();
                if !fresh.is_empty() {
                    lock(&self.deferred.0).extend(fresh);
                    poller.set_alarm(Instant::now());
                }
            }
            (drafts.has_raised, program.contexts == 0)
        });
        if is_closed && matches!(event, TraceEvent::Destroyed(_)) {
            self.desk.close();
            self.write_counts();
        }
        is_explained
    }

    /// Registered pages have left their addresses. Regions that came after `epoch` have the new ones.
    pub fn pages_departed(&self, all: &[DepartedPages], epoch: u64) {
        let call = Call {
            epoch,
            ..self.call(CallSite::capture_slowly())
        };
        self.run(|program, _| {
            for it in all {
                stale::departed(program, &call, &it.pages, it.how, it.was_shared);
            }
        });
    }

    /// A shared mapping has brought a region's own pages back.
    pub fn pages_returned(&self, addresses: Range<u64>) {
        self.run(|program, _| stale::returned(program, &addresses));
    }

    /// The process is exiting. One that has met an error is not expected to tidy up.
    pub fn finish(&self) {
        self.deliver_deferred();
        if !self.has_errors.load(Relaxed) {
            self.run(|program, drafts| lifetimes::exiting(program, drafts));
        }
        self.write_counts();
    }

    /// The findings that have been kept since the last call.
    pub fn take_findings(&self) -> Vec<Finding> {
        self.deliver_deferred();
        let kept = lock(&self.output).kept.as_mut().map(std::mem::take);
        kept.unwrap_or_default()
    }

    /// Forgets a device that has been closed, to serve another.
    pub fn reset(&self) {
        self.take_findings();
        *lock(&self.rules) = Default::default();
    }

    /// Runs rules, and then delivers what they have found.
    fn run<T>(&self, rules: impl FnOnce(&mut Program, &mut Drafts) -> T) -> T {
        let (result, fresh) = {
            let (program, drafts) = &mut *lock(&self.rules);
            (rules(program, drafts), drafts.take_fresh())
        };
        for (number, draft) in fresh {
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
        let question = draft.question.take();
        let is_near =
            |address: &Option<AddressVector>| address.is_none_or(|to| self.probe.is_local(&to));
        let evidence =
            question
                .filter(|(_, address)| is_near(address))
                .and_then(|(question, _)| match PREFETCHED.try_with(RefCell::take) {
                    Ok(Some((asked, answer))) if asked == question => answer,
                    _ => self.ask(&question),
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

    fn ask(&self, question: &PeerQuery) -> Option<PeerEvidence<Stack>> {
        if self.owns(question.qpn()) {
            Some(self.answer(question))
        } else {
            peer_query::ask(question)
        }
    }

    fn answer(&self, question: &PeerQuery) -> PeerEvidence<Stack> {
        let PeerEvidence {
            verdict,
            facts,
            stacks,
        } = lock(&self.rules).0.evidence_for(question);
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

    /// Starts the checker's thread, unless it runs.
    fn start(&'static self) -> Option<&'static Poller> {
        let start = || {
            let poller = Poller::new().ok()?;
            os::thread::spawn(|| {
                self.poller
                    .wait()
                    .as_ref()
                    .map_or((), |poller| self.attend(poller))
            })
            .ok()?;
            Some(poller)
        };
        self.poller.get_or_init(start).as_ref()
    }

    fn attend(&self, poller: &Poller) {
        BUSY.set(true);
        let mut next = Instant::now();
        loop {
            if Instant::now() >= next {
                self.tick();
                next = Instant::now() + TICK;
            }
            poller.set_alarm(next);
            self.deliver_deferred();
            // This fails only if the program has closed our descriptors.
            if poller.wait().is_err() {
                return;
            }
            self.desk.serve(|question| self.answer(question));
        }
    }

    fn tick(&self) {
        let awaited = events::awaited_cqs(&lock(&self.rules).0);
        let backlogs = awaited
            .into_iter()
            .filter_map(|cq| Some((cq, self.probe.cq_status(cq)?)));
        let backlogs = backlogs.collect();
        self.run(|program, drafts| rules::tick(program, drafts, &backlogs));
        self.write_counts();
    }

    /// Runs `body`, unless this thread is in the checker already: as it is when the checker frees
    /// memory, or a signal handler interrupts it.
    pub fn enter<T: Default>(body: impl FnOnce() -> T) -> T {
        if BUSY.replace(true) {
            return T::default();
        }
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
        BUSY.set(false);
        result.unwrap_or_default()
    }
}
