//! Running threads under loom, on memory that the test has prepared.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{self, SeqCst};

use loom::sync::atomic::AtomicU64;
use loom::thread::{self, ThreadId};

/// The most words that one execution may touch.
const CELLS: usize = 320;
const STACK: usize = 1 << 16;

/// One execution. All of loom's threads take turns on one real thread.
struct Execution {
    memory: Range<usize>,
    /// They are all made before any thread starts, since loom counts creating one as a store.
    cells: Vec<Rc<AtomicU64>>,
    addresses: Vec<usize>,
    /// The threads with a sequentially consistent store that no such load has followed yet.
    unfenced: Vec<ThreadId>,
}

thread_local!(static EXECUTION: RefCell<Option<Execution>> = const { RefCell::new(None) });

/// Says whether this is one of loom's threads, and it can still go on.
pub(crate) fn is_running() -> bool {
    !std::thread::panicking() && EXECUTION.try_with(|it| it.borrow().is_some()) == Ok(true)
}

fn with<T>(use_it: impl FnOnce(&mut Execution) -> T) -> T {
    EXECUTION.with_borrow_mut(|it| use_it(it.as_mut().expect("a model runs")))
}

/// Runs `body` in every way in which its threads can interleave with so many preemptions, and with
/// every value that their loads may see. Each run finds the atomics in `memory` as they are now.
pub fn explore(memory: Range<usize>, preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let (mut builder, body) = (loom::model::Builder::new(), Arc::new(body));
    builder.preemption_bound.get_or_insert(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        EXECUTION.set(Some(Execution {
            memory: memory.clone(),
            cells: (0..CELLS).map(|_| Rc::new(AtomicU64::new(0))).collect(),
            addresses: Vec::new(),
            unfenced: Vec::new(),
        }));
        // The first thread's stack is small.
        let body = Arc::clone(&body);
        spawn(move || body()).join();
        EXECUTION.take();
    });
}

/// A thread of a model.
pub struct Thread<T>(thread::JoinHandle<T>);

/// Starts a thread of a model.
pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Thread<T> {
    let spawned = thread::Builder::new().stack_size(STACK).spawn(body);
    Thread(spawned.expect("loom has room for a thread"))
}

impl<T> Thread<T> {
    /// Waits for its end.
    pub fn join(self) -> T {
        self.0.join().expect("a panic ends the whole model")
    }
}

/// Lets the other threads go on, in a loop that waits for them.
pub fn yield_now() {
    thread::yield_now();
}

/// One word. loom holds how it differs from what it was at the start, so that any cell can be any word.
pub(crate) struct Cell {
    difference: Rc<AtomicU64>,
    initial: u64,
}

impl Cell {
    pub fn at(address: usize, initial: u64) -> Option<Self> {
        let find = |it: &mut Execution| {
            it.memory.contains(&address).then_some(())?;
            let known = it.addresses.iter().position(|other| *other == address);
            let index = known.unwrap_or(it.addresses.len());
            it.addresses.extend(known.is_none().then_some(address));
            Some(Self {
                difference: Rc::clone(&it.cells[index]),
                initial,
            })
        };
        is_running().then(|| with(find))?
    }

    /// loom takes `SeqCst` for acquire and release, except in a fence. So one goes between each such
    /// store and the next such load of its thread.
    pub fn load(&self, order: Ordering) -> u64 {
        if order == SeqCst && set_unfenced(false) {
            loom::sync::atomic::fence(SeqCst);
        }
        self.difference.load(order) ^ self.initial
    }

    pub fn store(&self, value: u64, order: Ordering) {
        self.difference.store(value ^ self.initial, order);
        if order == SeqCst {
            set_unfenced(true);
        }
    }

    pub fn compare_exchange(
        &self,
        old: u64,
        new: u64,
        success: Ordering,
        failure: Ordering,
    ) -> Result<(), u64> {
        let [old, new] = [old, new].map(|value| value ^ self.initial);
        let exchanged = self.difference.compare_exchange(old, new, success, failure);
        if exchanged.is_ok() && success == SeqCst {
            set_unfenced(true);
        }
        exchanged.map(drop).map_err(|found| found ^ self.initial)
    }
}

/// Returns whether this thread was in the set.
fn set_unfenced(is_unfenced: bool) -> bool {
    let me = thread::current().id();
    with(|it| {
        let was = it.unfenced.contains(&me);
        it.unfenced.retain(|other| *other != me);
        it.unfenced.extend(is_unfenced.then_some(me));
        was
    })
}
