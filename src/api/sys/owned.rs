//! Ownership of a C object, and of everything that must outlive it.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// Dropping this destroys the C object, and then drops its `parents`. If the object cannot be
/// destroyed, the device may still use the parents, so they are leaked.
pub struct Owned<T, P> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    parents: ManuallyDrop<P>,
}

// SAFETY: libibverbs and librdmacm objects are not tied to a thread, and their calls are
// thread-safe.
unsafe impl<T, P: Send> Send for Owned<T, P> {}
// SAFETY: as above.
unsafe impl<T, P: Sync> Sync for Owned<T, P> {}

impl<T, P> Owned<T, P> {
    /// # Safety
    /// `object` must be live, must depend on nothing but `parents`, and must not be destroyed by
    /// anyone else.
    pub unsafe fn new(
        object: NonNull<T>,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
        parents: P,
    ) -> Self {
        Self {
            object,
            destroy,
            parents: ManuallyDrop::new(parents),
        }
    }

    /// Returns the C object, which is live for as long as `self` is.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    #[inline]
    pub fn parents(&self) -> &P {
        &self.parents
    }

    /// Destroys the C object and returns its parents, or returns `self` if the object stays.
    pub fn into_parents(self) -> Result<P, Self> {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: the object is live. If this call destroys it, `drop` never runs.
        unsafe {
            match (this.destroy)(this.object.as_ptr()) {
                0 => Ok(ManuallyDrop::take(&mut this.parents)),
                _ => Err(ManuallyDrop::into_inner(this)),
            }
        }
    }
}

impl<T, P> Drop for Owned<T, P> {
    fn drop(&mut self) {
        // SAFETY: `new` was given a live object that only `self` destroys. The parents are not
        // used after they are dropped.
        unsafe {
            if (self.destroy)(self.object.as_ptr()) == 0 {
                ManuallyDrop::drop(&mut self.parents);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn the_parents_are_leaked_if_the_object_stays() {
        extern "C" fn destroy(result: *mut c_int) -> c_int {
            // SAFETY: the pointer is to the test's integer.
            unsafe { *result }
        }
        for (mut result, holders) in [(0, 1), (libc::EBUSY, 2)] {
            let parent = Arc::new(());
            // SAFETY: the integer outlives the call.
            drop(unsafe { Owned::new(NonNull::from(&mut result), destroy, Arc::clone(&parent)) });
            assert_eq!(Arc::strong_count(&parent), holders);
        }
    }
}
