//! Keeps the functions that our wrappers have replaced in an object's function table.

use std::marker::PhantomData;
use std::mem::transmute_copy;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

/// The function that a slot held before it was wrapped. `F` is a function pointer type.
pub struct Original<F>(AtomicPtr<()>, PhantomData<F>);

impl<F> Default for Original<F> {
    fn default() -> Self {
        Self(AtomicPtr::default(), PhantomData)
    }
}

impl<F: Copy> Original<F> {
    /// Puts `wrapper` in `slot`, unless the slot is empty or has the wrapper already.
    ///
    /// # Safety
    /// `slot` can be read and written, and `F` is a function pointer type.
    pub unsafe fn wrap(&self, slot: *mut Option<F>, wrapper: F) {
        // SAFETY: an optional function pointer has the layout of a raw pointer, and the caller
        // guarantees the slot.
        let (slot, wrapper) = unsafe {
            let slot = AtomicPtr::<()>::from_ptr(slot.cast());
            (slot, transmute_copy::<F, *mut ()>(&wrapper))
        };
        let original = slot.load(Acquire);
        if !original.is_null() && original != wrapper {
            self.0.store(original, Release);
            slot.store(wrapper, Release);
        }
    }

    #[inline]
    pub fn get(&self) -> Option<F> {
        // SAFETY: the pointer is null, or `wrap` took it from a slot of this type.
        unsafe { transmute_copy(&self.0.load(Acquire)) }
    }
}

const BUCKETS: usize = 4096;

/// A value for each object, found by the object's address.
///
/// It has no lock, so threads do not contend for it and a forked child can read it. A value is never
/// removed: it serves the next object at the same address, and a program that uses a destroyed object
/// still reaches its library.
pub struct ByAddress<T: 'static>([AtomicPtr<Node<T>>; BUCKETS]);

struct Node<T: 'static> {
    address: usize,
    value: T,
    next: *mut Self,
}

impl<T: Default + Sync> ByAddress<T> {
    pub const fn new() -> Self {
        Self([const { AtomicPtr::new(null_mut()) }; _])
    }

    #[inline]
    fn bucket(&self, address: usize) -> &AtomicPtr<Node<T>> {
        // Fibonacci hashing, which spreads addresses that lie at a fixed stride.
        let hash = (address as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        &self.0[(hash >> (u64::BITS - BUCKETS.ilog2())) as usize]
    }

    #[inline]
    pub fn get<O>(&self, object: *const O) -> Option<&'static T> {
        // SAFETY: a node is complete before it is linked, and is never changed or freed afterwards.
        let follow = |node: *mut Node<T>| unsafe { node.as_ref() };
        let first = follow(self.bucket(object.addr()).load(Acquire));
        let mut nodes = std::iter::successors(first, |node| follow(node.next));
        let found = nodes.find(|node| node.address == object.addr());
        found.map(|node| &node.value)
    }

    /// The value of a new object, which only the creating thread knows of.
    pub fn get_or_insert<O>(&self, object: *const O) -> &'static T {
        self.get(object).unwrap_or_else(|| {
            let node = Box::into_raw(Box::new(Node {
                address: object.addr(),
                value: T::default(),
                next: null_mut(),
            }));
            // SAFETY: no other thread reaches the node until the update succeeds, and it is never freed.
            unsafe {
                let link = |first| {
                    (*node).next = first;
                    Some(node)
                };
                let _ = self
                    .bucket(object.addr())
                    .fetch_update(AcqRel, Acquire, link);
                &(*node).value
            }
        })
    }
}
