//! The atomics. Each operation is the real one, unless its address has a [`Cell`].

#![allow(missing_docs, reason = "they are as in the standard library")]

use std::sync::atomic::Ordering::{self, Relaxed};

use crate::model::{self, Cell};

pub fn fence(order: Ordering) {
    match model::is_running() {
        true => loom::sync::atomic::fence(order),
        false => std::sync::atomic::fence(order),
    }
}

macro_rules! atomic {
    ($name:ident, $int:ty) => {
        #[derive(Debug, Default, zerocopy::FromBytes)]
        #[repr(transparent)]
        pub struct $name(std::sync::atomic::$name);

        impl From<$int> for $name {
            fn from(value: $int) -> Self {
                Self::new(value)
            }
        }

        /// For the futex calls of other crates.
        impl std::ops::Deref for $name {
            type Target = std::sync::atomic::$name;

            fn deref(&self) -> &Self::Target {
                &self.0
            }
        }

        impl $name {
            pub const fn new(value: $int) -> Self {
                Self(std::sync::atomic::$name::new(value))
            }

            /// The same word, for one that a crate with the real atomics hands over.
            pub fn of_real(word: &std::sync::atomic::$name) -> &Self {
                // SAFETY: this type is a transparent wrapper.
                unsafe { &*std::ptr::from_ref(word).cast() }
            }

            /// The same words, for a crate with the real atomics.
            pub fn as_real(words: &[Self]) -> &[std::sync::atomic::$name] {
                // SAFETY: this type is a transparent wrapper.
                unsafe { std::slice::from_raw_parts(words.as_ptr().cast(), words.len()) }
            }

            pub const fn as_ptr(&self) -> *mut $int {
                self.0.as_ptr()
            }

            pub fn get_mut(&mut self) -> &mut $int {
                self.0.get_mut()
            }

            fn cell(&self) -> Option<Cell> {
                Cell::at(self.as_ptr().addr(), self.0.load(Relaxed).into())
            }

            pub fn load(&self, order: Ordering) -> $int {
                (self.cell()).map_or_else(|| self.0.load(order), |cell| cell.load(order) as $int)
            }

            pub fn store(&self, value: $int, order: Ordering) {
                match self.cell() {
                    Some(cell) => cell.store(value.into(), order),
                    None => self.0.store(value, order),
                }
            }

            pub fn compare_exchange(
                &self,
                old: $int,
                new: $int,
                success: Ordering,
                failure: Ordering,
            ) -> Result<$int, $int> {
                match self.cell() {
                    Some(cell) => (cell.compare_exchange(old.into(), new.into(), success, failure))
                        .map(|()| old)
                        .map_err(|found| found as $int),
                    None => self.0.compare_exchange(old, new, success, failure),
                }
            }

            pub fn fetch_update(
                &self,
                success: Ordering,
                failure: Ordering,
                mut update: impl FnMut($int) -> Option<$int>,
            ) -> Result<$int, $int> {
                let mut old = self.load(failure);
                loop {
                    match self.compare_exchange(old, update(old).ok_or(old)?, success, failure) {
                        Ok(old) => return Ok(old),
                        Err(found) => old = found,
                    }
                }
            }

            atomic! { @updates $int,
                swap |_, new| new,
                fetch_add <$int>::wrapping_add,
                fetch_sub <$int>::wrapping_sub,
                fetch_and |old, bits| old & bits,
                fetch_or |old, bits| old | bits,
                fetch_max <$int>::max,
                fetch_min <$int>::min,
            }
        }
    };
    (@updates $int:ty, $($method:ident $combine:expr,)*) => {$(
        pub fn $method(&self, operand: $int, order: Ordering) -> $int {
            let combine: fn($int, $int) -> $int = $combine;
            let updated = self.fetch_update(order, Relaxed, |old| Some(combine(old, operand)));
            updated.expect("it never gives up")
        }
    )*};
}

atomic!(AtomicU8, u8);
atomic!(AtomicU32, u32);
atomic!(AtomicU64, u64);
