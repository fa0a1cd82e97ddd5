//! What the command makes of the records: calls, with the objects and the requests that they are about.

use std::fmt;
use std::rc::Rc;

use softverbs_model::{QpState, Qpn};

use super::record::{Cqe, Wqe};

/// One step of the job's timeline. Times are nanoseconds on [`softverbs_os::clock`].
#[derive(Clone, Copy, Debug)]
pub enum Step<'a> {
    /// A call begins. Only its function, its thread and its start are known yet.
    Entered(&'a Call),
    /// A call is over, or its thread has ended in it.
    Returned(&'a Call),
    EmptyPolls(&'a EmptyPolls),
    /// A request will never complete: its QP is reset or destroyed, or its process has ended.
    Abandoned {
        work: &'a Work,
        time: u64,
    },
    /// Some of a thread's calls are missing here.
    Gap {
        thread: &'a Rc<Thread>,
        time: u64,
    },
}

/// Its name and its host's come from the program, and have been made safe to print.
#[derive(Debug)]
pub struct Process {
    /// Counts the processes of the job from 0. A process id may be used twice.
    pub index: usize,
    pub pid: u32,
    pub name: String,
    /// The name of its host, if that is not the command's.
    pub host: Option<String>,
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.host {
            Some(host) => write!(f, "process {} ({} on {host})", self.pid, self.name),
            None => write!(f, "process {} ({})", self.pid, self.name),
        }
    }
}

#[derive(Debug)]
pub struct Thread {
    pub process: Rc<Process>,
    pub id: u32,
    pub name: String,
}

/// A verbs or CM object. It displays as `cq1`, or for a QP as `qp1<0x008000>`.
#[derive(Debug)]
pub struct Object {
    /// Tells it from all other objects of the job.
    pub serial: u64,
    pub process: Rc<Process>,
    /// Such as `qp1`. If its creation was not recorded, this is `qp` for a QP, and otherwise an address.
    pub name: String,
    pub qpn: Option<Qpn>,
}

impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        self.qpn.map_or(Ok(()), |qpn| write!(f, "<{qpn}>"))
    }
}

#[derive(Clone, Debug)]
pub struct Call {
    /// Counts the calls of the job in the order in which they begin.
    pub serial: u64,
    pub thread: Rc<Thread>,
    pub function: Rc<str>,
    /// The number of calls that it is nested in. librdmacm calls libibverbs.
    pub depth: usize,
    pub start: u64,
    /// This is `None` until the call returns.
    pub end: Option<u64>,
    /// This is 0 unless the call has failed.
    pub errno: i32,
    /// The object that it acts on, and then the one that it has created.
    pub objects: [Option<Rc<Object>>; 2],
    pub items: Vec<Item>,
    pub(super) arguments: Vec<(String, String)>,
    pub(super) results: Vec<(String, String)>,
    pub(super) value: String,
    pub(super) cause: Option<String>,
}

/// Something that a call has done or learned.
#[derive(Clone, Debug)]
pub enum Item {
    /// A request or a receive was posted. `depth` counts what its queue then held.
    Posted {
        work: Rc<Work>,
        depth: usize,
    },
    /// The library refused a request, or an earlier one of the same list.
    Refused(Rc<Work>),
    Completed(Completed),
    Moved {
        qp: Rc<Object>,
        state: QpState,
    },
    Event {
        name: String,
        object: Option<Rc<Object>>,
        fields: Vec<(String, String)>,
    },
}

/// A request or a receive.
#[derive(Debug)]
pub struct Work {
    /// Tells it from all other work of the job.
    pub serial: u64,
    pub wqe: Wqe,
    /// A QP, or an SRQ.
    pub queue: Rc<Object>,
    /// The QP that it is for, if that is traced too.
    pub responder: Option<Rc<Object>>,
    pub thread: Rc<Thread>,
    pub time: u64,
    pub(super) ah: Option<Rc<Object>>,
}

#[derive(Clone, Debug)]
pub struct Completed {
    pub cqe: Cqe,
    pub qp: Rc<Object>,
    /// The request or receive that it is for, if the post was traced.
    pub work: Option<Rc<Work>>,
    /// The unsignaled requests before that one, which it completes too.
    pub unsignaled: Vec<Rc<Work>>,
    /// What the work's queue still holds.
    pub depth: usize,
    /// The request that has filled this receive, if its sender is traced too.
    pub sent: Option<Rc<Work>>,
}

/// Polls in a row, by one thread, that found nothing.
#[derive(Clone, Debug)]
pub struct EmptyPolls {
    pub thread: Rc<Thread>,
    pub function: &'static str,
    pub count: u64,
    pub start: u64,
    pub end: u64,
    /// The nanoseconds spent inside the calls.
    pub inside: u64,
    /// The names of the CQs.
    pub cqs: String,
}

impl Call {
    /// The objects that the call, its requests, its completions and its events are about.
    pub fn touched(&self) -> impl Iterator<Item = &Rc<Object>> {
        let objects = self.objects.iter().flatten();
        objects.chain(self.items.iter().filter_map(Item::object))
    }
}

impl Item {
    pub fn object(&self) -> Option<&Rc<Object>> {
        match self {
            Self::Posted { work, .. } | Self::Refused(work) => Some(&work.queue),
            Self::Completed(completed) => Some(&completed.qp),
            Self::Moved { qp, .. } => Some(qp),
            Self::Event { object, .. } => object.as_ref(),
        }
    }
}
