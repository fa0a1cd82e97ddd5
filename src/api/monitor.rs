//! The monitor: the background thread of an open device. It reads each asynchronous event and each
//! CM event, acknowledges it at once, and passes it to the object that it is about.
//!
//! Connections are therefore set up and torn down, and SRQs refilled, whatever the program's own
//! threads are doing.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, Weak};

use rustix::event::{EventfdFlags, PollFd, PollFlags};

use super::cm::CmChannel;
use super::event::{Element, EventQueue};
use super::sys::Context;
use super::watch::Deadline;
use super::{Error, Event, EventKind, Result, Subject};
use softverbs_abi::*;
use softverbs_os::{lock, thread};

/// A QP, CQ or SRQ that asynchronous events can be about.
pub trait EventTarget: Send + Sync {
    fn subject(&self) -> Subject;

    /// Runs on the monitor thread, before the event is queued for the program.
    fn on_event(&self, _: EventKind) {}
}

/// Finds Rust objects by the addresses of their C structures. Destroying a C object waits until its
/// events are acknowledged, so a lookup before the acknowledgement cannot find a later object at
/// the same address.
pub struct ObjectMap<T: ?Sized>(Mutex<HashMap<usize, Weak<T>>>);

impl<T: ?Sized> ObjectMap<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn add<C>(&self, address: *mut C, object: Weak<T>) {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, object| object.strong_count() > 0);
            let live = all.len();
            all.reserve(live);
        }
        all.insert(address.addr(), object);
    }

    pub fn find<C>(&self, address: *mut C) -> Option<Arc<T>> {
        lock(&self.0).get(&address.addr())?.upgrade()
    }
}

pub struct Monitor {
    state: Arc<MonitorState>,
    thread: Option<thread::ThreadHandle>,
}

struct MonitorState {
    context: Arc<Context>,
    objects: ObjectMap<dyn EventTarget>,
    subscribers: Mutex<Vec<Weak<EventQueue>>>,
    cm: Mutex<Option<Arc<CmChannel>>>,
    wakeup: OwnedFd,
    is_stopping: AtomicBool,
}

pub fn set_nonblocking(fd: BorrowedFd<'_>) -> Result<()> {
    rustix::io::ioctl_fionbio(fd, true).map_err(|errno| Error::io("ioctl", errno))
}

impl Monitor {
    pub fn start(context: Arc<Context>) -> Result<Self> {
        set_nonblocking(context.events())?;
        let wakeup = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let state = Arc::new(MonitorState {
            context,
            objects: ObjectMap::new(),
            subscribers: Mutex::default(),
            cm: Mutex::default(),
            wakeup: wakeup.map_err(|errno| Error::io("eventfd", errno))?,
            is_stopping: AtomicBool::new(false),
        });
        let running = Arc::clone(&state);
        let thread = thread::spawn(move || running.run()).map_err(Error::starting)?;
        Ok(Self {
            state,
            thread: Some(thread),
        })
    }

    pub fn watch<C>(&self, address: *mut C, object: &Arc<impl EventTarget + 'static>) {
        self.state.objects.add(address, Arc::downgrade(object) as _);
    }

    pub fn subscribe(&self) -> Arc<EventQueue> {
        let queue = Arc::default();
        let mut subscribers = lock(&self.state.subscribers);
        subscribers.retain(|queue| queue.strong_count() > 0);
        subscribers.push(Arc::downgrade(&queue));
        queue
    }

    /// Returns the device's CM event channel, and opens it on first use.
    pub fn cm(&self) -> Result<Arc<CmChannel>> {
        let mut cm = lock(&self.state.cm);
        if let Some(channel) = &*cm {
            return Ok(Arc::clone(channel));
        }
        let channel = Arc::clone(cm.insert(CmChannel::open(&self.state.context)?));
        self.state.wake();
        Ok(channel)
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        self.state.is_stopping.store(true, Release);
        self.state.wake();
        if let Some(thread) = self.thread.take() {
            thread.join();
        }
    }
}

impl MonitorState {
    fn wake(&self) {
        let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
    }

    fn run(&self) {
        // The descriptors of a removed device stay ready for ever, so they are no longer polled.
        let mut is_gone = [false; 3];
        while !self.is_stopping.load(Acquire) {
            let cm = lock(&self.cm).clone();
            let sources = [
                Some(self.wakeup.as_fd()),
                Some(self.context.events()),
                cm.as_ref().map(|channel| channel.fd()),
            ];
            let mut fds = [0, 1, 2].map(|at| match sources[at].filter(|_| !is_gone[at]) {
                Some(fd) => PollFd::from_borrowed_fd(fd, PollFlags::IN),
                None => PollFd::new(&self.wakeup, PollFlags::empty()),
            });
            let _ = Deadline::after(None).poll(&mut fds);
            for (at, fd) in fds
                .iter()
                .enumerate()
                .filter(|(_, fd)| !fd.revents().is_empty())
            {
                let has_taken = match at {
                    0 => rustix::io::read(&self.wakeup, &mut [0; 8]).is_ok(),
                    1 => self.take_event(),
                    _ => cm.as_ref().is_some_and(|channel| channel.take_event()),
                };
                is_gone[at] |= !has_taken && fd.revents() != PollFlags::IN;
            }
        }
    }

    /// Handles one asynchronous event. Returns false if none could be read.
    fn take_event(&self) -> bool {
        let (verbs, mut raw) = (self.context.verbs, ibv_async_event::ZERO);
        // SAFETY: the context is live, and `raw` is writable.
        if unsafe { (verbs.ibv_get_async_event)(self.context.as_ptr(), &mut raw) } != 0 {
            return false;
        }
        let (kind, element) = EventKind::from_c(raw.event_type);
        // SAFETY: `raw` began as zeros, and any bits are valid for both members.
        let (address, port) = unsafe { (raw.element.wq, raw.element.port_num) };
        let (object, subject) = match element {
            Element::Object => (self.objects.find(address), None),
            Element::Port => (None, Some(Subject::Port(port as u8))),
            Element::Nothing => (None, Some(Subject::Device)),
        };
        // SAFETY: `ibv_get_async_event` has just returned this event, and it is acknowledged once.
        unsafe { (verbs.ibv_ack_async_event)(&mut raw) };
        let subject = subject.or(object.map(|object| {
            object.on_event(kind);
            object.subject()
        }));
        if let Some(subject) = subject {
            let subscribers = lock(&self.subscribers).clone();
            for queue in subscribers.iter().filter_map(Weak::upgrade) {
                queue.update(|events| events.push_back(Event { kind, subject }));
            }
        }
        true
    }
}
