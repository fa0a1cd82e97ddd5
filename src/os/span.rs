//! Lists of byte ranges in this process that others may change while we copy them.
//!
//! Registered memory is never a Rust slice: the program, and its peers, use it at any time.

use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;

/// One range, laid out as `struct iovec`. `W` says whether it may be written.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span<'a, const W: bool> {
    pub(super) base: *mut u8,
    pub(super) len: usize,
    memory: PhantomData<&'a [u8]>,
}

impl<'a, const W: bool> Span<'a, W> {
    /// # Safety
    /// The range must stay readable, and writable if `W`, for `'a`.
    #[inline]
    pub unsafe fn new(address: u64, len: u32) -> Self {
        Self::at(
            std::ptr::with_exposed_provenance_mut(address as usize),
            len as usize,
        )
    }

    #[inline]
    fn at(base: *mut u8, len: usize) -> Self {
        Self {
            base,
            len,
            memory: PhantomData,
        }
    }

    /// The bytes of words in an arena.
    #[inline]
    pub fn of_words(words: &'a [AtomicU64]) -> Self {
        Self::at(words.as_ptr().cast_mut().cast(), size_of_val(words))
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn bytes(&self) -> Bytes<'_, W> {
        Bytes {
            spans: std::slice::from_ref(self),
            skip: 0,
            len: self.len,
        }
    }
}

impl<'a> From<&'a [u8]> for Span<'a, false> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::at(bytes.as_ptr().cast_mut(), bytes.len())
    }
}

impl<'a> From<&'a mut [u8]> for Span<'a, true> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::at(bytes.as_mut_ptr(), bytes.len())
    }
}

/// A run of bytes that lies in several spans.
#[derive(Clone, Copy, Debug)]
pub struct Bytes<'a, const W: bool> {
    spans: &'a [Span<'a, W>],
    skip: usize,
    len: usize,
}

/// Bytes to copy from.
pub type Source<'a> = Bytes<'a, false>;
/// Bytes to copy to.
pub type Sink<'a> = Bytes<'a, true>;

impl<'a, const W: bool> Bytes<'a, W> {
    #[inline]
    pub fn new(spans: &'a [Span<'a, W>]) -> Self {
        Self {
            spans,
            skip: 0,
            len: spans.iter().map(|span| span.len).sum(),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The first `at` bytes, or all if there are fewer, and the rest.
    #[inline]
    pub fn split(self, at: usize) -> (Self, Self) {
        let at = at.min(self.len);
        (
            Self { len: at, ..self },
            Self {
                skip: self.skip + at,
                len: self.len - at,
                ..self
            },
        )
    }

    /// Its non-empty parts, in order.
    #[inline]
    pub fn spans(self) -> impl Iterator<Item = Span<'a, W>> {
        let Self {
            mut skip, mut len, ..
        } = self;
        self.spans.iter().filter_map(move |span| {
            let skipped = skip.min(span.len);
            let taken = len.min(span.len - skipped);
            skip -= skipped;
            len -= taken;
            (taken > 0).then(|| Span::at(span.base.wrapping_add(skipped), taken))
        })
    }
}

impl Source<'_> {
    /// Copies as many bytes as `to` has room for.
    #[inline(always)]
    pub fn copy_to(self, to: Span<'_, true>) {
        if let [from] = self.spans {
            // SAFETY: both are valid spans, and a run lies within its spans.
            return unsafe {
                copy(
                    from.base.wrapping_add(self.skip),
                    to.base,
                    self.len.min(to.len),
                )
            };
        }
        let mut at = to.base;
        for from in self.split(to.len).0.spans() {
            // SAFETY: both are valid spans, and `split` keeps the total within `to`.
            unsafe { copy(from.base, at, from.len) };
            at = at.wrapping_add(from.len);
        }
    }
}

impl Sink<'_> {
    /// Takes as many bytes as there is room for.
    #[inline(always)]
    pub fn copy_from(self, from: Span<'_, false>) {
        if let [to] = self.spans {
            // SAFETY: both are valid spans, and a run lies within its spans.
            return unsafe {
                copy(
                    from.base,
                    to.base.wrapping_add(self.skip),
                    self.len.min(from.len),
                )
            };
        }
        let mut at = from.base;
        for to in self.split(from.len).0.spans() {
            // SAFETY: both are valid spans, and `split` keeps the total within `from`.
            unsafe { copy(at, to.base, to.len) };
            at = at.wrapping_add(to.len);
        }
    }
}

/// `memmove`, but a word moves as one: programs poll words.
///
/// # Safety
/// As for [`std::ptr::copy`].
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if len == 8 {
            to.cast::<u64>()
                .write_unaligned(from.cast::<u64>().read_unaligned());
        } else if let 9..=16 = len {
            let words = [0, len - 8].map(|at| (at, from.add(at).cast::<u64>().read_unaligned()));
            for (at, word) in words {
                to.add(at).cast::<u64>().write_unaligned(word);
            }
        } else if len > 0 {
            std::ptr::copy(from, to, len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_run_is_gathered_across_its_spans() {
        let spans = [&b"sca"[..], b"", b"tter-gat", b"her"].map(Span::from);
        let mut copied = [b'.'; 12];
        let (_, rest) = Source::new(&spans).split(2);
        rest.split(10).0.copy_to(Span::from(&mut copied[..]));
        assert_eq!(&copied, b"atter-gath..");
    }

    #[test]
    fn a_copy_stops_at_the_shorter_side() {
        let (mut first, mut second) = ([b'.'; 2], [b'.'; 4]);
        let spans = [Span::from(&mut first[..]), Span::from(&mut second[..])];
        Sink::new(&spans).copy_from(Span::from(&b"abc"[..]));
        assert_eq!((&first, &second), (b"ab", b"c..."));
    }
}
