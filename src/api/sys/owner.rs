//! The Rust value that owns registered memory, such as a `Vec`.

use std::any::{Any, TypeId};
use std::ptr::NonNull;

/// A boxed value of any type, which is neither moved nor referenced until it is dropped or taken
/// back. A slice that was borrowed from the value therefore stays valid until then, even if the bytes
/// lie inside the value itself.
pub struct Owner {
    /// This is no `Box`, because moving a `Box` asserts that nothing else points into it.
    value: NonNull<dyn Any + Send>,
    type_id: TypeId,
}

// SAFETY: the value is `Send`.
unsafe impl Send for Owner {}
// SAFETY: `&Owner` gives no access to the value.
unsafe impl Sync for Owner {}

impl Owner {
    /// Boxes `value`, and returns what `borrow` makes of it at its final address.
    pub fn new<T: Send + 'static, R>(value: T, borrow: impl FnOnce(&mut T) -> R) -> (Self, R) {
        let mut value = NonNull::from(Box::leak(Box::new(value)));
        let type_id = TypeId::of::<T>();
        let owner = Self { value, type_id };
        // SAFETY: the box is live, and nothing else refers to it yet.
        (owner, borrow(unsafe { value.as_mut() }))
    }

    pub fn is<T: 'static>(&self) -> bool {
        self.type_id == TypeId::of::<T>()
    }

    /// # Panics
    /// If the value is no `T`.
    pub fn into_inner<T: 'static>(self) -> T {
        assert!(self.is::<T>());
        let value = std::mem::ManuallyDrop::new(self).value.cast::<T>();
        // SAFETY: the pointer is that of a leaked `Box<T>`, and `drop` will not run.
        *unsafe { Box::from_raw(value.as_ptr()) }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the pointer is that of a leaked box, which only `self` owns.
        drop(unsafe { Box::from_raw(self.value.as_ptr()) });
    }
}
