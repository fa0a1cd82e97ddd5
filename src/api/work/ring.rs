//! The [`Work`] in flight on one of a QP's two queues. WQEs complete in order, so this is a
//! lock-free ring with one producer, the QP, and one consumer, the CQ.
//!
//! Sequence numbers wrap. The slots from `head` to `tail` are full and belong to the reader. The
//! others belong to the writer.

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::{Memory, Work};
use crate::api::memory::Scratch;
use crate::api::{ObjectId, qp};

pub struct Ring {
    /// The number of slots is a power of two.
    slots: Box<[UnsafeCell<MaybeUninit<Work>>]>,
    pub depth: u32,
    head: AtomicU32,
    tail: AtomicU32,
    /// The id of the QP that the queue belongs to.
    pub queue_pair: ObjectId,
    /// The QP, if it is UC or UD. The CQ moves such a QP from SQE to ERR after a failed send.
    pub unreliable: Mutex<Weak<qp::QpInner>>,
    /// The GRH of each slot, for a UD receive queue.
    pub headers: OnceLock<Scratch<40>>,
    /// The result of each slot's atomic. It is registered when the first atomic is posted.
    pub results: OnceLock<Scratch<8>>,
}

// SAFETY: each slot belongs to either the one writer or the one reader, and the release stores to
// `head` and `tail` hand it over.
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

    /// Whether the reader has taken all published work.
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
        // SAFETY: `index` masks the sequence number to the number of slots, which is not 0.
        unsafe { self.slots.get_unchecked(self.index(sequence)) }
            .get()
            .cast()
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        let (head, tail) = (*self.head.get_mut(), *self.tail.get_mut());
        for count in 0..tail.wrapping_sub(head) {
            // SAFETY: the slots from `head` to `tail` are full, and the reader is gone.
            unsafe { self.slot(head.wrapping_add(count)).drop_in_place() };
        }
    }
}

/// The QP's end of a ring. The slots from `tail` to `next` are staged: full, but not yet visible to
/// the reader.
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
    /// [`Writer::room`] must not be 0.
    #[inline(always)]
    pub unsafe fn stage(&mut self, work: Work) {
        // SAFETY: the ring has room, so the slot is empty and belongs to the writer.
        unsafe { self.ring.slot(self.next).write(work) };
        self.next = self.next.wrapping_add(1);
    }

    /// Makes the staged work visible to the reader. This must precede the post, because another
    /// thread may poll the CQE at once.
    #[inline]
    pub fn publish(&mut self) {
        self.ring.tail.store(self.next, Release);
    }

    /// Turns the last `count` published slots back into staged ones.
    ///
    /// # Safety
    /// The device must have refused that work, so that no CQE can lead the reader to it.
    pub unsafe fn unpublish(&mut self, count: u32) {
        self.ring.tail.store(self.next.wrapping_sub(count), Release);
    }

    /// Removes the staged work, and returns it in order.
    pub fn unstage(&mut self) -> Vec<Work> {
        let tail = self.ring.tail.load(Relaxed);
        let staged = std::mem::replace(&mut self.next, tail).wrapping_sub(tail);
        // SAFETY: staged slots are full and belong to the writer. `next` has been reset, so each is
        // read only once.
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

    /// Returns the sequence number of the oldest work, and the number of full slots.
    #[inline]
    pub fn span(&self) -> (u32, u32) {
        let head = self.0.head.load(Relaxed);
        (head, self.0.tail.load(Acquire).wrapping_sub(head))
    }

    /// Drops up to `most` of the oldest work, and stops at the first that wants a completion.
    /// Returns whether it dropped any.
    ///
    /// # Safety
    /// The conditions of [`Reader::pop`] must hold for `most` slots.
    #[inline]
    pub unsafe fn skip_unreported(&mut self, most: u32) -> bool {
        let (head, mut count) = (self.0.head.load(Relaxed), 0);
        while count < most {
            let slot = self.0.slot(head.wrapping_add(count));
            // SAFETY: the caller guarantees that the slot is full. It belongs to the reader until
            // `head` is stored.
            let work = unsafe { &mut *slot };
            if work.wants_completion {
                break;
            }
            // The other fields need no drop, so the slot now counts as empty.
            work.keep_alive = None;
            if !matches!(work.memory, Memory::None) {
                work.memory = Memory::None;
            }
            count += 1;
        }
        self.0.head.store(head.wrapping_add(count), Release);
        count > 0
    }

    /// Removes the oldest work. `finish` runs first, while the slot's scratch memory cannot be
    /// reused.
    ///
    /// # Safety
    /// [`Reader::span`] must have shown a full slot, and the device must have finished with its
    /// WQE.
    #[inline(always)]
    pub unsafe fn pop<R>(&mut self, finish: impl FnOnce(&Ring, usize, &Work) -> R) -> (Work, R) {
        let head = self.0.head.load(Relaxed);
        let slot = self.0.slot(head);
        // SAFETY: the caller guarantees that the slot is full. It belongs to the reader until
        // `head` is stored.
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
        // SAFETY: the ring has room.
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
            // SAFETY: the slot is full, and no device uses it.
            assert_eq!(unsafe { reader.pop(|_, _, _| ()) }.0.id, id);
        }
        writing.join().unwrap();
    }

    #[test]
    fn what_the_device_refused_comes_back() {
        let (mut writer, reader) = Ring::of(ObjectId::NONE, 4);
        (0..3).for_each(|id| stage(&mut writer, id));
        writer.publish();
        // SAFETY: no device has seen the work.
        unsafe { writer.unpublish(2) };
        let ids: Vec<_> = writer.unstage().iter().map(|work| work.id).collect();
        assert_eq!((ids, reader.span(), writer.room()), (vec![1, 2], (0, 1), 3));
    }
}
