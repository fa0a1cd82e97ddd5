//! State that a forked child must not share with its parent.

use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Mutex, MutexGuard};

use softverbs_model::Error;
use softverbs_os::ForkGeneration;

/// A static of which each process makes its own value at first use. A forked child leaves its parent's
/// value as it is, because a lock in it may be held by a thread that the child does not have.
pub struct PerProcess<T: 'static>(AtomicPtr<ProcessValue<T>>);

struct ProcessValue<T: 'static> {
    generation: ForkGeneration,
    /// The value of the nearest ancestor that made one.
    parent: Option<&'static Self>,
    value: T,
}

impl<T: Send + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    fn newest(&self) -> Option<&'static ProcessValue<T>> {
        // SAFETY: the pointer is null, or was leaked by `get_or_init`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// This process's value, if it has made one.
    pub fn get(&self) -> Option<&'static T> {
        let newest = self.newest()?;
        newest.generation.is_current().then_some(&newest.value)
    }

    /// This process's value. If it has none yet, `init` makes one, and is given the inherited value.
    pub fn get_or_init(&self, init: impl Fn(Option<&'static T>) -> T) -> &'static T {
        loop {
            let parent = match self.newest() {
                Some(own) if own.generation.is_current() => return &own.value,
                parent => parent,
            };
            let new = Box::leak(Box::new(ProcessValue {
                generation: ForkGeneration::current(),
                parent,
                value: init(parent.map(|parent| &parent.value)),
            }));
            let old = parent.map_or(null_mut(), |parent| std::ptr::from_ref(parent).cast_mut());
            // If another thread was first, the new value stays unused.
            let _ = self.0.compare_exchange(old, new, AcqRel, Acquire);
        }
    }

    /// The values of the processes that this one was forked from, the nearest first.
    pub fn inherited(&self) -> impl Iterator<Item = &'static T> {
        std::iter::successors(self.newest(), |it| it.parent)
            .filter(|it| !it.generation.is_current())
            .map(|it| &it.value)
    }
}

impl<T: Default + Send> PerProcess<Mutex<T>> {
    /// Locks this process's table, which starts empty.
    pub fn lock(&self) -> MutexGuard<'static, T> {
        softverbs_os::lock(self.get_or_init(|_| Mutex::default()))
    }

    /// The error for an object that is not in this process's table. It is inherited if an ancestor's
    /// table `has` it, or if that table was locked at the fork and so cannot be read.
    pub fn why_missing(&self, name: &'static str, has: impl Fn(&T) -> bool) -> Error {
        let may_have = |table: &Mutex<T>| table.try_lock().map_or(true, |table| has(&table));
        match self.inherited().any(may_have) {
            true => Error::Inherited,
            false => Error::NotLive(name),
        }
    }
}
