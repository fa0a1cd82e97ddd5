//! A queue whose `push` is always inlined.
//!
//! `VecDeque`'s is not, so its argument is built on the stack and copied in wider pieces. The CPU cannot
//! forward such stores, and first waits for all earlier ones, among them a request's to a line that the
//! peer is polling.

#[derive(Default)]
pub(super) struct Fifo<T> {
    /// Their number is 0 or a power of two.
    slots: Vec<T>,
    head: usize,
    len: usize,
}

impl<T: Copy + Default> Fifo<T> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    fn index(&self, place: usize) -> usize {
        self.head.wrapping_add(place) & self.slots.len().wrapping_sub(1)
    }

    /// Makes room for one more, and returns whether there was memory for that.
    #[inline(always)]
    pub fn reserve(&mut self) -> bool {
        self.len < self.slots.len() || self.try_grow()
    }

    #[cold]
    fn try_grow(&mut self) -> bool {
        let has_memory = self.slots.try_reserve_exact(self.len.max(4)).is_ok();
        if has_memory {
            self.grow();
        }
        has_memory
    }

    #[cold]
    fn grow(&mut self) {
        let first = if self.len == 0 { 0 } else { self.index(0) };
        self.slots.rotate_left(first);
        self.slots.resize(self.len + self.len.max(4), T::default());
        self.head = 0;
    }

    #[inline(always)]
    pub fn push(&mut self, value: T) {
        if self.len == self.slots.len() {
            self.grow();
        }
        let index = self.index(self.len);
        self.slots[index] = value;
        self.len += 1;
    }

    #[inline(always)]
    pub fn front(&self) -> Option<&T> {
        self.slots.get(self.index(0)).filter(|_| self.len > 0)
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        let value = *self.front()?;
        (self.head, self.len) = (self.head.wrapping_add(1), self.len - 1);
        Some(value)
    }

    pub fn retain(&mut self, keeps: impl Fn(&T) -> bool) {
        for _ in 0..self.len {
            if let Some(value) = self.pop().filter(&keeps) {
                self.push(value);
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        (0..self.len).map(|place| &self.slots[self.index(place)])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn it_does_as_the_standard_queue_while_it_grows_and_wraps() {
        let (mut ours, mut standard, mut random) = (
            Fifo::default(),
            VecDeque::new(),
            fastrand::Rng::with_seed(1),
        );
        for value in 0..2000_u32 {
            match random.u8(..100) {
                0 => {
                    ours.retain(|value| value % 7 != 0);
                    standard.retain(|value| value % 7 != 0);
                }
                1..40 => assert_eq!(ours.pop(), standard.pop_front()),
                40..50 => assert!(ours.reserve()),
                _ => {
                    ours.push(value);
                    standard.push_back(value);
                }
            }
            assert!(ours.iter().eq(&standard));
        }
    }
}
