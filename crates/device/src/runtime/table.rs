//! The objects that peers name by index.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, Weak};

use softverbs_model::{Error, Result};
use softverbs_os::heap::{Heap, HeapBlock};
use softverbs_os::{emergency_heap, lock};

use crate::arena::qp_context::QpContext;

/// A freed index waits behind this many others, so that a stale number finds nothing for a while.
const QUARANTINE: usize = 256;

#[derive(Debug)]
pub struct Table<T> {
    what: &'static str,
    limit: u32,
    rows: Mutex<Rows<T>>,
}

#[derive(Debug)]
struct Rows<T> {
    objects: Vec<Weak<T>>,
    free: VecDeque<u32>,
}

impl<T> Table<T> {
    pub fn new(what: &'static str, limit: u32) -> Self {
        Self {
            what,
            limit,
            rows: Mutex::new(Rows {
                objects: Vec::new(),
                free: VecDeque::new(),
            }),
        }
    }

    /// Enters the object that `make` makes for a free index. New indexes are given in order.
    pub fn insert(&self, make: impl FnOnce(u32) -> Result<Arc<T>>) -> Result<Arc<T>> {
        emergency_heap::check()?;
        let Rows { objects, free } = &mut *lock(&self.rows);
        if free.len() <= QUARANTINE && objects.len() < self.limit as usize {
            let object = make(objects.len() as u32)?;
            objects.push(Arc::downgrade(&object));
            return Ok(object);
        }
        let index = *free.front().ok_or(Error::Exhausted {
            what: self.what,
            limit: self.limit.into(),
        })?;
        let object = make(index)?;
        free.pop_front();
        objects[index as usize] = Arc::downgrade(&object);
        Ok(object)
    }

    pub fn remove(&self, index: u32) {
        let mut rows = lock(&self.rows);
        rows.objects[index as usize] = Weak::new();
        rows.free.push_back(index);
    }

    /// Calls `visit` with the object at `index`, if there is one.
    pub fn with(&self, index: u32, visit: impl FnOnce(&T)) {
        let object = lock(&self.rows)
            .objects
            .get(index as usize)
            .and_then(Weak::upgrade);
        object.as_deref().map(visit);
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        lock(&self.rows)
            .objects
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }
}

/// A table in which each index keeps one [`QpContext`] for good.
#[derive(Debug)]
pub struct ContextTable<T> {
    table: Table<T>,
    contexts: Mutex<Vec<Arc<HeapBlock>>>,
}

impl<T> ContextTable<T> {
    pub fn new(what: &'static str, limit: u32) -> Self {
        Self {
            table: Table::new(what, limit),
            contexts: Mutex::default(),
        }
    }

    /// As [`Table::insert`]. A new context is entered in `directory`, where peers find it.
    pub fn insert(
        &self,
        heap: &Arc<Heap>,
        directory: &[AtomicU32],
        make: impl FnOnce(u32, Arc<HeapBlock>) -> Result<Arc<T>>,
    ) -> Result<Arc<T>> {
        self.table.insert(|index| {
            let mut contexts = lock(&self.contexts);
            if contexts.len() == index as usize {
                let context = heap.allocate(size_of::<QpContext>())?;
                directory[index as usize].store(context.line(), Release);
                contexts.push(Arc::new(context));
            }
            make(index, Arc::clone(&contexts[index as usize]))
        })
    }
}

impl<T> std::ops::Deref for ContextTable<T> {
    type Target = Table<T>;

    fn deref(&self) -> &Table<T> {
        &self.table
    }
}
