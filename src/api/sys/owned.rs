//! A C object, and all that must outlive it.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

/// Dropping it destroys the object, and then lets go of its `parents`. If the object cannot be
/// destroyed, the device may still use them, so they are leaked.
pub struct Owned<T, P> {
    object: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    parents: ManuallyDrop<P>,
}

// SAFETY: any thread may call the verbs on an object, and several may at once.
unsafe impl<T, P: Send> Send for Owned<T, P> {}
// SAFETY: as above.
unsafe impl<T, P: Sync> Sync for Owned<T, P> {}

impl<T, P> Owned<T, P> {
    /// # Safety
    /// `object` is live, needs no more than `parents`, and is ended by nothing but `destroy`.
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

    /// It is live for as long as `self` is.
    #[inline]
    pub fn as_ptr(&self) -> *mut T {
        self.object.as_ptr()
    }

    #[inline]
    pub fn parents(&self) -> &P {
        &self.parents
    }
}

impl<T, P> Drop for Owned<T, P> {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`; and the parents are not used again.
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
            // SAFETY: it is the test's integer.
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
