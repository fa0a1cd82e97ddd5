//! Queues of events behind a descriptor, and the acknowledgements that destruction waits for.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use softverbs_model::{EventKind, Result};
use softverbs_os::event_socket::EventSocket;
use softverbs_os::lock;

/// Events with a descriptor that is readable while there are any.
///
/// A reader receives one token from the descriptor, and then calls [`EventQueue::take`].
#[derive(Debug)]
pub struct EventQueue<T> {
    socket: EventSocket,
    state: Mutex<QueueState<T>>,
}

#[derive(Debug)]
struct QueueState<T> {
    /// The events by their sequence number, each with its object.
    events: BTreeMap<u64, (Owner, T)>,
    /// The sequence numbers of each object's events, so that destroying one object does not search those
    /// of all.
    turns: BTreeSet<(Owner, u64)>,
    last_turn: u64,
    /// How many tokens have not been sent, because the socket was full.
    owed: usize,
}

/// Identifies the object whose destruction drops an event.
pub type Owner = u64;

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self> {
        Ok(Self {
            socket: EventSocket::new()?,
            state: Mutex::new(QueueState {
                events: BTreeMap::new(),
                turns: BTreeSet::new(),
                last_turn: 0,
                owed: 0,
            }),
        })
    }

    pub fn fd(&self) -> RawFd {
        self.socket.fd()
    }

    pub fn may_block(&self) -> bool {
        self.socket.may_block()
    }

    pub fn push(&self, owner: Owner, event: T) {
        let state = &mut *lock(&self.state);
        state.last_turn += 1;
        state.events.insert(state.last_turn, (owner, event));
        state.turns.insert((owner, state.last_turn));
        state.owed += usize::from(!self.socket.notify(0));
    }

    /// The oldest event. There is none if it was purged after the token was received.
    pub fn take(&self) -> Option<T> {
        let mut state = lock(&self.state);
        while state.owed > 0 && self.socket.notify(0) {
            state.owed -= 1;
        }
        let (turn, (owner, event)) = state.events.pop_first()?;
        state.turns.remove(&(owner, turn));
        Some(event)
    }

    /// The oldest event and its token, for a reader that only peeks at the descriptor.
    pub fn pop(&self) -> Option<T> {
        self.socket.take();
        self.take()
    }

    /// Removes those of an owner's events that `matches`, with their tokens.
    pub fn purge(&self, owner: Owner, matches: impl Fn(&T) -> bool) -> Vec<T> {
        let state = &mut *lock(&self.state);
        let (events, its) = (&mut state.events, (owner, 0)..=(owner, u64::MAX));
        let turns = (state.turns).extract_if(its, |(_, turn)| matches(&events[turn].1));
        let purged: Vec<T> = (Vec::from_iter(turns).iter())
            .filter_map(|(_, turn)| Some(events.remove(turn)?.1))
            .collect();
        let forgiven = purged.len().min(state.owed);
        state.owed -= forgiven;
        for _ in forgiven..purged.len() {
            self.socket.take();
        }
        purged
    }
}

/// An object that events refer to.
#[derive(Debug, Default)]
pub struct EventSource {
    /// The address of the C structure by which the program knows the object.
    tag: AtomicUsize,
    state: Mutex<Unacknowledged>,
    acknowledged: Condvar,
}

#[derive(Debug, Default)]
struct Unacknowledged {
    events: u64,
    is_closed: bool,
    is_awaited: bool,
}

impl EventSource {
    pub fn set_tag(&self, tag: usize) {
        self.tag.store(tag, Relaxed);
    }

    pub fn tag(&self) -> usize {
        self.tag.load(Relaxed)
    }

    /// Counts an event that is handed to the program, unless the object is being destroyed.
    #[must_use]
    pub fn hand_out(&self) -> bool {
        let mut state = lock(&self.state);
        state.events += u64::from(!state.is_closed);
        !state.is_closed
    }

    pub fn acknowledge(&self, events: u32) {
        let mut state = lock(&self.state);
        state.events = state.events.saturating_sub(events.into());
        if state.is_awaited {
            self.acknowledged.notify_all();
        }
    }

    /// From now on no event is handed out.
    pub fn close(&self) {
        lock(&self.state).is_closed = true;
    }

    /// Waits until the program has acknowledged all the events that it was handed, or `timeout` has
    /// passed. Returns how many are still unacknowledged.
    pub fn wait_until_acknowledged(&self, timeout: Duration) -> u64 {
        let is_owed = |state: &mut Unacknowledged| {
            state.is_awaited = state.events > 0;
            state.is_awaited
        };
        let waited = self
            .acknowledged
            .wait_timeout_while(lock(&self.state), timeout, is_owed);
        waited.unwrap_or_else(PoisonError::into_inner).0.events
    }
}

/// The asynchronous events of a context.
#[derive(Debug)]
pub struct AsyncEvents(EventQueue<(EventKind, Arc<EventSource>)>);

impl AsyncEvents {
    pub(crate) fn new() -> Result<Self> {
        EventQueue::new().map(Self)
    }

    pub fn fd(&self) -> RawFd {
        self.0.fd()
    }

    pub(crate) fn raise(&self, kind: EventKind, source: &Arc<EventSource>) {
        let state = lock(&source.state);
        if !state.is_closed {
            self.0.push(owner(source), (kind, Arc::clone(source)));
        }
    }

    /// The event for a token, with the tag of its object.
    pub fn take(&self) -> Option<(EventKind, usize)> {
        self.0
            .take()
            .filter(|(_, source)| source.hand_out())
            .map(|(kind, source)| (kind, source.tag()))
    }

    /// Drops the unread events of an object that is being destroyed.
    pub(crate) fn withdraw(&self, source: &Arc<EventSource>) {
        source.close();
        self.0.purge(owner(source), |_| true);
    }
}

fn owner(source: &Arc<EventSource>) -> Owner {
    Arc::as_ptr(source).addr() as Owner
}
