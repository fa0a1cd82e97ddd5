//! The structures that programs hold, and the check that a pointer is one of them.
//!
//! Each C structure is the first member of an [`Object`]. Most calls look their pointers up, so that a
//! destroyed or made-up one is refused. The calls of the data path trust theirs: the inline half of
//! `verbs.h` has followed it already.

use std::any::Any;
use std::cell::UnsafeCell;
use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Weak};

use super::process::Process;
use softverbs_abi::ibv_context;
use softverbs_model::trace::{Handle, TraceEvent};
use softverbs_model::{Error, Result};
use softverbs_os::{ForkGeneration, lock, trace};

/// When a context is closed, its objects are destroyed in this order, the newest of a rank first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    QueuePair,
    Window,
    /// Whatever is used only by the ranks above, or by newer objects of this one.
    Resource,
    Domain,
    Context,
}

/// What stands behind a C structure.
pub trait Verbs: Send + Sync + 'static {
    /// The structure that we allocate.
    type C;
    /// The part of it that programs point to.
    type Public;
    const OFFSET: usize = 0;
    const NAME: &'static str;
    const RANK: Rank;

    /// The structure's `handle`, if it has one.
    fn handle(_: &Self::Public) -> Option<u32> {
        None
    }

    fn destroy(&self) -> Result<()>;

    /// Lets go of whatever would make [`Verbs::destroy`] fail, because the context is closing.
    fn abandon(&self) {}
}

#[repr(C)]
pub struct Object<T: Verbs> {
    c: UnsafeCell<T::C>,
    generation: ForkGeneration,
    handle: u32,
    pub inner: T,
}

// SAFETY: `c` belongs to the program, which shares it between threads by the rules of the verbs.
unsafe impl<T: Verbs> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Verbs> Sync for Object<T> {}

impl<T: Verbs> Object<T> {
    pub fn c(&self) -> *mut T::C {
        self.c.get()
    }

    /// Whether it is live, and no call is waiting to be failed.
    #[inline]
    pub fn is_unwatched(&self) -> bool {
        self.generation.is_current_and_unarmed()
    }

    /// Later objects have greater ones.
    pub fn handle(&self) -> u32 {
        self.handle
    }

    pub fn public(&self) -> *mut T::Public {
        self.c().wrapping_byte_add(T::OFFSET).cast()
    }
}

impl<T: Verbs> Drop for Object<T> {
    /// For [`trust`] to see, while the memory is in quarantine.
    fn drop(&mut self) {
        self.generation = ForkGeneration::NONE;
    }
}

impl<T: Verbs> std::ops::Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

trait Live: Any + Send + Sync {
    fn force(&self);
}

impl<T: Verbs> Live for Object<T> {
    fn force(&self) {
        self.abandon();
        let _ = self.destroy();
    }
}

/// The live objects, by the address that the program has. A tree never needs a large allocation.
#[derive(Default)]
pub struct Registry {
    entries: BTreeMap<usize, Entry>,
    count: u64,
    /// Under the checker: the memory of the objects that were destroyed last, kept from reuse.
    quarantine: VecDeque<Weak<dyn Live>>,
}

impl Entry {
    fn trace_end(&self, address: usize) {
        const QUARANTINE: usize = 4096;
        if trace::is_on() {
            trace::emit(|| TraceEvent::Destroyed(Handle(address)));
            let quarantine = &mut lock(&Process::current().objects).quarantine;
            quarantine.truncate(QUARANTINE - 1);
            quarantine.push_front(Arc::downgrade(&self.object));
        }
    }
}

struct Entry {
    object: Arc<dyn Live>,
    context: usize,
    order: (Rank, std::cmp::Reverse<u64>),
}

/// Hands a new object of `context` to the program. `describe` makes its structure from its handle.
pub fn register<T: Verbs>(
    context: *mut ibv_context,
    inner: T,
    describe: impl FnOnce(&T, u32) -> T::C,
) -> Arc<Object<T>> {
    let mut registry = lock(&Process::current().objects);
    registry.count += 1;
    let (order, handle) = (
        (T::RANK, std::cmp::Reverse(registry.count)),
        registry.count as u32,
    );
    let object = Arc::new(Object {
        c: describe(&inner, handle).into(),
        generation: ForkGeneration::current(),
        handle,
        inner,
    });
    let entry = Entry {
        object: Arc::clone(&object) as _,
        context: context.addr(),
        order,
    };
    registry
        .entries
        .insert(object.public().expose_provenance(), entry);
    drop(registry);
    super::checker::created(&object, context);
    object
}

/// Moves a new object's entry to the address of an inherited structure. If another thread's object
/// has that place already, this one is forgotten, and the answer is false.
pub fn take_place<T: Verbs>(object: &Object<T>, inherited: *const T::Public) -> bool {
    let entries = &mut lock(&Process::current().objects).entries;
    let is_free = !entries.contains_key(&inherited.addr());
    let entry = entries.remove(&object.public().addr()).filter(|_| is_free);
    entries.extend(entry.map(|entry| (inherited.addr(), entry)));
    is_free
}

/// The live object at `pointer`.
pub fn find<T: Verbs>(pointer: *const T::Public) -> Result<Arc<Object<T>>> {
    if pointer.is_null() {
        return Err(Error::Null(T::NAME));
    }
    let process = Process::current();
    trace::emit(|| TraceEvent::CallTarget(Handle::of(pointer)));
    let found = lock(&process.objects)
        .entries
        .get(&pointer.addr())
        .map(|entry| Arc::clone(&entry.object));
    let Some(object) = found.and_then(|object| {
        (object as Arc<dyn Any + Send + Sync>)
            .downcast::<Object<T>>()
            .ok()
    }) else {
        let has = |old: &Registry| old.entries.contains_key(&pointer.addr());
        return Err(process.why_missing(T::NAME, |it| &it.objects, has));
    };
    // SAFETY: it is part of `object`, which we hold.
    match T::handle(unsafe { &*object.public() }) {
        Some(handle) if handle != object.handle => Err(Error::NotLive(T::NAME)),
        _ => Ok(object),
    }
}

/// The context of the live object at `address`.
pub fn context_of(address: usize) -> Option<*mut ibv_context> {
    let context = lock(&Process::current().objects)
        .entries
        .get(&address)?
        .context;
    Some(std::ptr::with_exposed_provenance_mut(context))
}

/// The live objects of one kind.
pub fn all<T: Verbs>() -> Vec<Arc<Object<T>>> {
    let registry = lock(&Process::current().objects);
    let objects = registry.entries.values();
    let objects = objects.map(|entry| Arc::clone(&entry.object) as Arc<dyn Any + Send + Sync>);
    objects.flat_map(Arc::downcast).collect()
}

pub fn latest_handle() -> u32 {
    lock(&Process::current().objects).count as u32
}

/// As [`find`], where a null pointer means none.
pub fn find_optional<T: Verbs>(pointer: *const T::Public) -> Result<Option<Arc<Object<T>>>> {
    (!pointer.is_null()).then(|| find(pointer)).transpose()
}

/// The object at `pointer`, with no look-up.
///
/// # Safety
/// `pointer` is null, or that of a `T` that is not destroyed during `'a`.
#[inline]
pub unsafe fn trust<'a, T: Verbs>(pointer: *const T::Public) -> Result<&'a Object<T>> {
    // SAFETY: the caller's promise.
    let object = unsafe { follow::<T>(pointer) }?;
    if object.generation.is_current() {
        Ok(object)
    } else {
        Err(disowned(Handle::of(pointer), object.generation, T::NAME))
    }
}

/// As [`trust`], but the object may be inherited.
///
/// # Safety
/// As for [`trust`].
#[inline]
pub unsafe fn follow<'a, T: Verbs>(pointer: *const T::Public) -> Result<&'a Object<T>> {
    if pointer.is_null() {
        return Err(Error::Null(T::NAME));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { &*pointer.byte_sub(T::OFFSET).cast::<Object<T>>() })
}

#[cold]
fn disowned(object: Handle, generation: ForkGeneration, name: &'static str) -> Error {
    trace::emit(|| TraceEvent::CallTarget(object));
    match generation {
        ForkGeneration::NONE => Error::NotLive(name),
        _ => Error::Inherited,
    }
}

/// Destroys the object and frees its structure. A forked child has disowned its parent's already.
pub fn destroy<T: Verbs>(pointer: *const T::Public) -> Result<()> {
    trace::emit(|| TraceEvent::Destroying(Handle::of(pointer)));
    match find::<T>(pointer) {
        Err(Error::Inherited) => return Ok(()),
        found => found?.destroy()?,
    }
    let entry = lock(&Process::current().objects)
        .entries
        .remove(&pointer.addr());
    entry.inspect(|entry| entry.trace_end(pointer.addr()));
    Ok(())
}

/// Destroys what is left of a context, as the kernel does when its descriptor is closed.
pub fn destroy_all_of(context: usize) {
    let mut left: Vec<_> = lock(&Process::current().objects)
        .entries
        .extract_if(.., |_, entry| entry.context == context)
        .collect();
    left.sort_by_key(|(_, entry)| entry.order);
    for (address, entry) in &left {
        entry.object.force();
        entry.trace_end(*address);
    }
}
