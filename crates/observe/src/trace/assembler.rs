//! Joins the records of each thread into calls. Records must come in the order of their times.

use std::rc::Rc;

use softverbs_model::text::plain;
use softverbs_model::{QpState, Qpn};

use super::calls::{Call, EmptyPolls, Item, Object, Process, Step, Thread, Work};
use super::objects::Objects;
use super::record::{Note, Polls, Record, Return, Role, ValueKind, Wqe};
use super::requests::Requests;

/// The deepest nesting of calls that is kept. A `longjmp` out of a signal handler leaves a call open.
const DEEPEST: usize = 16;

pub type Sink<'a> = &'a mut dyn FnMut(Step<'_>);

/// A thread, and the calls that it is in, outermost first.
pub struct CallStack {
    pub thread: Rc<Thread>,
    pub open: Vec<Call>,
    /// The time of its latest record.
    pub time: u64,
}

#[derive(Default)]
pub struct Assembler {
    objects: Objects,
    pub requests: Requests,
    /// Numbers the calls and the work.
    count: u64,
}

impl Assembler {
    pub fn take(&mut self, stack: &mut CallStack, time: u64, record: Record, sink: Sink<'_>) {
        let process = stack.thread.process.clone();
        stack.time = stack.time.max(time);
        match record {
            Record::Enter { function, object } => {
                if stack.open.len() == DEEPEST {
                    stack.unwind(sink);
                }
                self.count += 1;
                let call = Call {
                    serial: self.count,
                    thread: stack.thread.clone(),
                    function,
                    depth: stack.open.len(),
                    start: time,
                    end: None,
                    errno: 0,
                    objects: [self.objects.find(&process, object), None],
                    items: Vec::new(),
                    arguments: Vec::new(),
                    results: Vec::new(),
                    value: String::new(),
                    cause: None,
                };
                sink(Step::Entered(&call));
                stack.open.push(call);
            }
            Record::Return(outcome) => {
                if let Some(mut call) = stack.open.pop() {
                    (call.end, call.errno) = (Some(time), outcome.errno);
                    call.value = self.value(&process, outcome);
                    // `rdma_create_id` and its like return their object through a pointer.
                    if let Some(made) = call.objects[1]
                        .as_ref()
                        .filter(|_| !matches!(outcome.kind, ValueKind::Object))
                    {
                        call.results.insert(0, ("created".into(), made.to_string()));
                    }
                    sink(Step::Returned(&call));
                }
            }
            Record::Wqe(wqe) => {
                if let Some(call) = stack.open.last_mut() {
                    self.post(call, wqe, time);
                }
            }
            Record::Cqe(cqe) => {
                let qpn = Qpn::new(cqe.qpn);
                let qp = self.requests.qp(&process, qpn).cloned();
                // A QP whose creation was not recorded is filed under an odd address, which no object has.
                let qp = qp.unwrap_or_else(|| {
                    self.objects
                        .find_qp(&process, u64::from(cqe.qpn) << 1 | 1, qpn)
                });
                let completed = self.requests.complete(qp, cqe);
                if let Some(call) = stack.open.last_mut() {
                    call.items.push(Item::Completed(completed));
                }
            }
            Record::Polls(polls) => sink(Step::EmptyPolls(&self.empty_polls(&stack.thread, polls))),
            Record::Note(Note::Thread { id, name }) => {
                stack.unwind(sink);
                stack.thread = Rc::new(Thread {
                    process,
                    id,
                    name: plain(&name),
                });
            }
            Record::Note(Note::ThreadEnded) => stack.unwind(sink),
            Record::Note(Note::Gap) => {
                stack.unwind(sink);
                self.requests.note_gap(&process);
                sink(Step::Gap {
                    thread: &stack.thread,
                    time: stack.time,
                });
            }
            Record::Note(note) => {
                if let Some(call) = stack.open.last_mut() {
                    self.note(call, note, time, sink);
                }
            }
        }
    }

    /// Gives up the work that a process has left behind at `time`.
    pub fn end_process(&mut self, process: &Process, time: u64, sink: Sink<'_>) {
        for object in self.objects.destroy_all(process) {
            abandon(self.requests.destroy(&object), time, sink);
        }
        self.requests.remove_process(process);
    }

    pub fn empty_polls(&self, thread: &Rc<Thread>, polls: Polls) -> EmptyPolls {
        let cqs = polls.cqs.iter().filter(|cq| **cq != 0);
        let mut cqs: Vec<_> = cqs
            .map(|cq| self.objects.name(&thread.process, *cq))
            .collect();
        cqs.extend((polls.flags & Polls::MORE_CQS != 0).then(|| "...".into()));
        EmptyPolls {
            thread: thread.clone(),
            function: if polls.flags & Polls::EXTENDED == 0 {
                "ibv_poll_cq"
            } else {
                "ibv_start_poll"
            },
            count: polls.count,
            start: polls.start,
            end: polls.end,
            inside: polls.inside,
            cqs: cqs.join(", "),
        }
    }

    fn value(&self, process: &Process, outcome: Return) -> String {
        match (outcome.kind, outcome.value) {
            (ValueKind::Void, _) => "void".into(),
            (ValueKind::Signed, number) => (number as i64).to_string(),
            (ValueKind::Unsigned, number) => number.to_string(),
            (ValueKind::Object | ValueKind::Address, address) => {
                self.objects.name(process, address)
            }
        }
    }

    fn post(&mut self, call: &mut Call, wqe: Wqe, time: u64) {
        let process = &call.thread.process;
        let queue = match wqe.qpn {
            0 => self.objects.find(process, wqe.queue),
            qpn => Some(self.objects.find_qp(process, wqe.queue, Qpn::new(qpn))),
        };
        let Some(queue) = queue else { return };
        let ah = self.objects.find(process, wqe.ah);
        self.count += 1;
        let work = Rc::new(Work {
            serial: self.count,
            wqe,
            responder: self.requests.responder(&queue, &wqe, ah.as_ref()),
            queue: queue.clone(),
            thread: call.thread.clone(),
            time,
            ah,
        });
        let depth = self.requests.post(&work);
        call.objects[0] = Some(queue);
        call.items.push(Item::Posted { work, depth });
    }

    fn note(&mut self, call: &mut Call, note: Note, time: u64, sink: Sink<'_>) {
        let process = &call.thread.process.clone();
        match note {
            Note::Arguments(fields) => call.arguments = self.objects.fields(process, fields),
            Note::Decoded(fields) => call.add_decoded(self.objects.fields(process, fields)),
            Note::Results(fields) => {
                let mut results = self.objects.fields(process, fields);
                results.retain(|result| !call.arguments.contains(result));
                call.results.extend(results);
            }
            Note::Cause(cause) => call.cause = Some(plain(&cause)),
            Note::Created { object, name, role } => {
                call.objects[1] = Some(self.create(process, object, &name, role));
            }
            Note::Opened(addresses) => self.requests.add_addresses(process, addresses),
            Note::Destroyed(address) => {
                let object = self.objects.destroy(process, address);
                abandon(
                    object.iter().flat_map(|it| self.requests.destroy(it)),
                    time,
                    sink,
                );
            }
            Note::Modified { qp, state, peer } => {
                let Some(qp) = self.objects.find(process, qp) else {
                    return;
                };
                if let Some((qpn, address)) = peer {
                    self.requests.connect(&qp, (Qpn::new(qpn), address));
                }
                if let Some(Ok(state)) = state.map(QpState::try_from) {
                    if state == QpState::Reset {
                        abandon(self.requests.reset(&qp), time, sink);
                    }
                    call.items.push(Item::Moved { qp, state });
                }
            }
            Note::Withdrawn { count } => {
                for item in call.items.iter_mut().rev().take(count) {
                    if let Item::Posted { work, .. } = item {
                        self.requests.withdraw(work);
                        *item = Item::Refused(work.clone());
                    }
                }
            }
            Note::Event {
                name,
                object,
                fields,
            } => call.items.push(Item::Event {
                name: plain(&name),
                object: self.objects.find(process, object),
                fields: self.objects.fields(process, fields),
            }),
            Note::Thread { .. } | Note::ThreadEnded | Note::Gap => {}
        }
    }

    fn create(
        &mut self,
        process: &Rc<Process>,
        address: u64,
        name: &str,
        role: Role,
    ) -> Rc<Object> {
        // Closing a context ends its objects with no record, and their addresses are used again.
        if let Some(old) = self.objects.destroy(process, address) {
            self.requests.destroy(&old);
        }
        let (qpn, srq) = match role {
            Role::Qp { qpn, srq, .. } => (Some(Qpn::new(qpn)), srq),
            Role::AddressHandle(_) | Role::Other => (None, None),
        };
        let object = self.objects.create(process, address, name, qpn);
        let srq = srq.and_then(|srq| self.objects.find(process, srq));
        self.requests.create(&object, role, srq.as_ref());
        object
    }
}

fn abandon(all: impl IntoIterator<Item = Rc<Work>>, time: u64, sink: Sink<'_>) {
    for work in all {
        sink(Step::Abandoned { work: &work, time });
    }
}

impl CallStack {
    /// Ends the open calls, which will never return.
    pub fn unwind(&mut self, sink: Sink<'_>) {
        while let Some(call) = self.open.pop() {
            sink(Step::Returned(&call));
        }
    }
}

impl Call {
    /// Shows the members of a structure in place of the pointer to it, and of its mask. A member that has
    /// the name of a parameter replaces that.
    fn add_decoded(&mut self, fields: Vec<(String, String)>) {
        let is_structure =
            |name: &str| name.contains("attr") || name.contains("param") || name == "mask";
        if !fields.is_empty() {
            self.arguments.retain(|(name, _)| !is_structure(name));
        }
        for field in fields {
            match self.arguments.iter_mut().find(|(name, _)| *name == field.0) {
                Some(argument) => *argument = field,
                None => self.arguments.push(field),
            }
        }
    }
}
