//! The work that one of a QP's queues has in flight. It completes in order, so it is a ring: the QP
//! writes it and the CQ reads it, perhaps on two threads, and neither takes a lock.
//!
//! Sequence numbers wrap. The places from `head` to `tail` are full, and the reader's. The others
//! are the writer's.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Memory, Work};
use crate::api::memory::Scratch;
use crate::api::{ObjectId, qp};

pub struct Ring {
    /// Their number is a power of two.
    slots: Box<[UnsafeCell<MaybeUninit<Work>>]>,
    pub depth: u32,
    head: AtomicU32,
    tail: AtomicU32,
    /// The id of its QP.
    pub queue_pair: ObjectId,
    /// Its QP, if a failed request would stop only that one's sending.
    pub unreliable: Mutex<Weak<qp::QpInner>>,
    /// Those of datagrams.
    pub headers: OnceLock<Scratch<40>>,
    /// Those of atomics.
    pub results: OnceLock<Scratch<8>>,
}

// SAFETY: a place is the one writer's or the one reader's, and the counters hand it over.
unsafe impl Sync for Ring where Work: Send {}

impl Ring {
    pub fn of(queue_pair: ObjectId, depth: u32) -> (Writer, Reader) {
        let slots = (0..depth.next_power_of_two()).map(|_| UnsafeCell::new(MaybeUninit::uninit()));
        let ring = Arc::new(Self {
            slots: slots.collect(),
            depth,
            head: AtomicU32::new(0),
            tail: AtomicU32::new(0),
            queue_pair,
            unreliable: Mutex::default(),
            headers: OnceLock::new(),
            results: OnceLock::new(),
        });
        let writer = Writer {
            ring: Arc::clone(&ring),
            next: 0,
        };
        (writer, Reader(ring))
    }

    /// Whether all that was published has been taken.
    pub fn is_empty(&self) -> bool {
        self.head.load(Acquire) == self.tail.load(Acquire)
    }

    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    #[inline]
    pub fn index(&self, sequence: u32) -> usize {
        sequence as usize & (self.slots.len() - 1)
    }

    #[inline]
    fn slot(&self, sequence: u32) -> *mut Work {
        // SAFETY: the index is masked to their number, which is not 0.
        unsafe { self.slots.get_unchecked(self.index(sequence)) }
            .get()
            .cast()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let (head, tail) = (*self.head.get_mut(), *self.tail.get_mut());
        for count in 0..tail.wrapping_sub(head) {
            // SAFETY: the place is full, and there is no reader.
            unsafe { self.slot(head.wrapping_add(count)).drop_in_place() };
        }
    }
}

/// It fills the places from `tail` to `next` before it publishes them.
pub struct Writer {
    ring: Arc<Ring>,
    next: u32,
}

impl Writer {
    #[inline]
    pub fn ring(&self) -> &Arc<Ring> {
        &self.ring
    }

    /// The sequence number of the next work.
    #[inline]
    pub fn next(&self) -> u32 {
        self.next
    }

    #[inline]
    pub fn room(&self) -> u32 {
        self.ring.depth - self.next.wrapping_sub(self.ring.head.load(Acquire))
    }

    /// # Safety
    /// There is room.
    #[inline(always)]
    pub unsafe fn stage(&mut self, work: Work) {
        // SAFETY: by the caller's promise the place is empty, and ours.
        unsafe { self.ring.slot(self.next).write(work) };
        self.next = self.next.wrapping_add(1);
    }

    /// This comes before the device hears of the work, since its completion may be polled at once.
    #[inline]
    pub fn publish(&mut self) {
        self.ring.tail.store(self.next, Release);
    }

    /// Makes the last `count` that were published staged again.
    ///
    /// # Safety
    /// The device has not taken them, so no completion leads the reader to them.
    pub unsafe fn unpublish(&mut self, count: u32) {
        self.ring.tail.store(self.next.wrapping_sub(count), Release);
    }

    /// Takes back what is staged, the oldest first.
    pub fn unstage(&mut self) -> Vec<Work> {
        let tail = self.ring.tail.load(Relaxed);
        let staged = std::mem::replace(&mut self.next, tail).wrapping_sub(tail);
        // SAFETY: the places are full and ours, and now count as empty.
        let take = |count| unsafe { self.ring.slot(tail.wrapping_add(count)).read() };
        (0..staged).map(take).collect()
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.unstage();
    }
}

pub struct Reader(Arc<Ring>);

impl Reader {
    #[inline]
    pub fn ring(&self) -> &Ring {
        &self.0
    }

    /// The sequence number of the oldest work, and how much there is.
    #[inline]
    pub fn span(&self) -> (u32, u32) {
        let head = self.0.head.load(Relaxed);
        (head, self.0.tail.load(Acquire).wrapping_sub(head))
    }

    /// Drops up to `most` of the oldest, as far as nobody awaits them. Says whether there were any.
    ///
    /// # Safety
    /// As for [`Reader::pop`], for each of them.
    #[inline]
    pub unsafe fn skip_unreported(&mut self, most: u32) -> bool {
        let (head, mut count) = (self.0.head.load(Relaxed), 0);
        while count < most {
            let slot = self.0.slot(head.wrapping_add(count));
            // SAFETY: by the caller's promise the place is full, and ours until the store.
            let work = unsafe { &mut *slot };
            if work.wants_completion {
                break;
            }
            // Emptied of these, it needs no drop.
            work.keep_alive = None;
            if !matches!(work.memory, Memory::None) {
                work.memory = Memory::None;
            }
            count += 1;
        }
        self.0.head.store(head.wrapping_add(count), Release);
        count > 0
    }

    /// Takes the oldest work. `finish` runs before its place and its scratch are used again.
    ///
    /// # Safety
    /// [`Reader::span`] has shown it, and the device is done with it.
    #[inline(always)]
    pub unsafe fn pop<R>(&mut self, finish: impl FnOnce(&Ring, usize, &Work) -> R) -> (Work, R) {
        let head = self.0.head.load(Relaxed);
        let slot = self.0.slot(head);
        // SAFETY: by the caller's promise the place is full, and ours until the store.
        let taken = unsafe {
            let result = finish(&self.0, self.0.index(head), &*slot);
            (slot.read(), result)
        };
        self.0.head.store(head.wrapping_add(1), Release);
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Sink;

    fn stage(writer: &mut Writer, id: u64) {
        assert!(writer.room() > 0);
        // SAFETY: there is room.
        unsafe { writer.stage(Work::receive(Sink::empty().id(id))) };
    }

    #[test]
    fn work_crosses_threads_in_order_while_the_numbers_wrap() {
        const COUNT: u64 = 2000;
        let (mut writer, mut reader) = Ring::of(ObjectId::NONE, 3);
        writer.next = u32::MAX - 100;
        writer.ring.head.store(writer.next, Relaxed);
        writer.publish();
        let writing = std::thread::spawn(move || {
            for id in 0..COUNT {
                while writer.room() == 0 {
                    std::thread::yield_now();
                }
                stage(&mut writer, id);
                writer.publish();
            }
        });
        for id in 0..COUNT {
            while reader.span().1 == 0 {
                std::thread::yield_now();
            }
            // SAFETY: there is one, and no device.
            assert_eq!(unsafe { reader.pop(|_, _, _| ()) }.0.id, id);
        }
        writing.join().unwrap();
    }

    #[test]
    fn what_the_device_refused_comes_back() {
        let (mut writer, reader) = Ring::of(ObjectId::NONE, 4);
        (0..3).for_each(|id| stage(&mut writer, id));
        writer.publish();
        // SAFETY: there is no device.
        unsafe { writer.unpublish(2) };
        let ids: Vec<_> = writer.unstage().iter().map(|work| work.id).collect();
        assert_eq!((ids, reader.span(), writer.room()), (vec![1, 2], (0, 1), 3));
    }
}
