//! The device's one thread. It runs tasks when a descriptor changes or a time comes, and otherwise
//! sleeps.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Barrier, Mutex, Weak};
use std::time::Instant;

use softverbs_model::Result;
use softverbs_os::arena::Arena;
use softverbs_os::poller::{INTERRUPTED, Poller};
use softverbs_os::thread_state::ThreadId;
use softverbs_os::{lock, thread};

use crate::arena::Header;

/// Work for the engine. It must not wait for another process, and may be run when it has nothing to do.
pub trait Task: Send + Sync {
    fn run(&self);
}

#[derive(Debug)]
pub struct Engine {
    core: Arc<Core>,
    thread: Mutex<Option<thread::ThreadHandle>>,
}

#[derive(Debug)]
struct Core {
    poller: Poller,
    schedule: Mutex<Schedule>,
}

#[derive(Debug, Default)]
struct Schedule {
    timers: BTreeMap<(Instant, u64), Weak<dyn Task>>,
    watches: HashMap<u64, Weak<dyn Task>>,
    last_key: u64,
    is_stopping: bool,
}

impl Schedule {
    fn new_key(&mut self) -> u64 {
        self.last_key += 1;
        self.last_key
    }
}

impl Engine {
    /// Starts the thread. It holds the liveness futex of `arena`, which the kernel marks when it dies.
    pub fn start(arena: Arc<Arena>) -> Result<Self> {
        let core = Arc::new(Core {
            poller: Poller::new()?,
            schedule: Mutex::default(),
        });
        let started = Arc::new(Barrier::new(2));
        let (running, has_started) = (Arc::clone(&core), Arc::clone(&started));
        let thread = thread::spawn(move || {
            let header = arena.header::<Header>();
            header.engine.store(ThreadId::current().0, Relaxed);
            header.liveness.hold_during(|| {
                started.wait();
                while running.turn() {}
            });
        })?;
        has_started.wait();
        Ok(Self {
            core,
            thread: Mutex::new(Some(thread)),
        })
    }

    /// Runs `task` once, at `deadline` or soon after.
    pub fn at(&self, deadline: Instant, task: Weak<dyn Task>) {
        let mut schedule = lock(&self.core.schedule);
        if schedule
            .timers
            .first_key_value()
            .is_none_or(|((first, _), _)| deadline < *first)
        {
            self.core.poller.set_alarm(deadline);
        }
        let key = schedule.new_key();
        schedule.timers.insert((deadline, key), task);
    }

    pub fn soon(&self, task: Weak<dyn Task>) {
        self.at(Instant::now(), task);
    }

    /// Runs `task` each time that `fd` gets input or hangs up. The task must read all that is there.
    pub fn watch<T: AsFd>(&self, fd: T, task: Weak<dyn Task>) -> Result<Watched<T>> {
        let mut schedule = lock(&self.core.schedule);
        let key = schedule.new_key();
        self.core.poller.add(&fd, key)?;
        schedule.watches.insert(key, task);
        Ok(Watched {
            fd,
            key,
            core: Arc::clone(&self.core),
        })
    }

    /// Runs `task` when a signal wakes the thread. It blocks all but the one with which glibc has each
    /// thread follow a `setuid`.
    pub fn after_signals(&self, task: Weak<dyn Task>) {
        lock(&self.core.schedule).watches.insert(INTERRUPTED, task);
    }

    /// Ends the thread, and waits for that.
    pub fn stop(&self) {
        {
            let mut schedule = lock(&self.core.schedule);
            schedule.is_stopping = true;
            self.core.poller.set_alarm(Instant::now());
        }
        let thread = lock(&self.thread).take();
        if let Some(thread) = thread {
            thread.join();
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Core {
    /// Descriptors come before timers, so that no retry runs out while its answer waits unread.
    fn turn(&self) -> bool {
        let keys = self.poller.wait();
        let now = Instant::now();
        let mut schedule = lock(&self.schedule);
        let mut tasks: Vec<_> = match keys {
            Some(keys) => keys
                .iter()
                .filter_map(|key| schedule.watches.get(key).cloned())
                .collect(),
            None => schedule.watches.values().cloned().collect(),
        };
        while let Some(due) = schedule
            .timers
            .first_entry()
            .filter(|timer| timer.key().0 <= now)
        {
            tasks.push(due.remove());
        }
        if schedule.is_stopping {
            return false;
        }
        if let Some(((next, _), _)) = schedule.timers.first_key_value() {
            self.poller.set_alarm(*next);
        }
        drop(schedule);
        for task in tasks.iter().filter_map(Weak::upgrade) {
            let _ = catch_unwind(AssertUnwindSafe(|| task.run()));
        }
        true
    }
}

/// A descriptor that the engine watches until this is dropped.
#[derive(Debug)]
pub struct Watched<T: AsFd> {
    fd: T,
    key: u64,
    core: Arc<Core>,
}

impl<T: AsFd> Watched<T> {
    /// Has the engine run another task for it from now on.
    pub fn hand_to(&self, task: Weak<dyn Task>) {
        lock(&self.core.schedule).watches.insert(self.key, task);
    }
}

impl<T: AsFd> std::ops::Deref for Watched<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.fd
    }
}

impl<T: AsFd> Drop for Watched<T> {
    fn drop(&mut self) {
        self.core.poller.remove(&self.fd);
        lock(&self.core.schedule).watches.remove(&self.key);
    }
}

/// Schedules a task, unless it is scheduled for an earlier time already.
#[derive(Debug, Default)]
pub struct Alarm(Option<Instant>);

impl Alarm {
    pub fn set(&mut self, engine: &Engine, deadline: Instant, task: Weak<dyn Task>) {
        if self.0.is_none_or(|set| deadline < set) {
            self.0 = Some(deadline);
            engine.at(deadline, task);
        }
    }

    /// Clears the alarm if its time has come. The task calls this when it runs.
    pub fn rang(&mut self) {
        self.0.take_if(|set| *set <= Instant::now());
    }
}
