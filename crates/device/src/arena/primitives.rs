//! What the arena's protocols use of the `os` crate, in forms that the loom models can follow.
//!
//! The unit tests of this crate have loom's atomics, while `os` keeps the real ones.

#[cfg(not(test))]
pub use real::*;

#[cfg(test)]
pub use modelled::*;

#[cfg(not(test))]
mod real {
    use std::sync::atomic::AtomicU64;

    use softverbs_os::rseq::Permit;
    use softverbs_os::span::Span;
    pub use softverbs_os::{fence, wait::spin_briefly};

    /// The word that `permit` depends on.
    #[inline(always)]
    pub fn word_of(permit: Permit<'_>) -> &AtomicU64 {
        permit.word
    }

    /// The bytes of words in an arena.
    #[inline(always)]
    pub fn span_of<const W: bool>(words: &[AtomicU64]) -> Span<'_, W> {
        Span::of_words(words)
    }
}

#[cfg(test)]
mod modelled {
    use std::sync::atomic::AtomicU64;
    use std::time::Duration;

    use softverbs_os::rseq::Permit;
    use softverbs_os::span::Span;

    /// loom knows only ordinary fences.
    pub mod fence {
        use std::sync::atomic::{Ordering, fence};

        pub fn is_available() -> bool {
            true
        }

        pub fn light() {
            fence(Ordering::SeqCst);
        }

        pub use light as heavy;
    }

    /// No clock may decide how many steps a model takes.
    pub fn spin_briefly<T>(_: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        attempt()
    }

    pub fn word_of(permit: Permit<'_>) -> &AtomicU64 {
        AtomicU64::of_real(permit.word)
    }

    pub fn span_of<const W: bool>(words: &[AtomicU64]) -> Span<'_, W> {
        Span::of_words(AtomicU64::as_real(words))
    }
}
