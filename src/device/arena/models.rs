//! The protocols of this folder under loom, which tries the ways in which threads can interleave, and
//! the values that a weakly ordered machine may give their loads. Each thread stands for a process.
//!
//! The code is the product's, on a real arena: only the atomics are replaced (`tests/loom-std`).

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use loom_std::model::{self, Thread, yield_now};

use super::completions::{Arm, Completions, Entry, Layout, Ring};
use super::keys::KeySlot;
use super::qp_context::{QpContext, Resources};
use super::qp_guard::{self, QpGuard};
use super::receives::{Receives, Shape};
use super::shortcut::{Label, Shortcut};
use super::{Header, ProcessView};
use crate::device::link::shm::Peer;
use crate::device::memory::access::Scope;
use crate::device::memory::mr_cache::LocalMrCache;
use crate::model::{
    Access, Backing, Block, Completion, CompletionOpcode, Fault, Key, Psn, QpAttributes, QpState,
    QpType, Qpn, Refusal, Region, Sge,
};
use crate::os::arena::Arena;
use crate::os::heap::{Extent, Heap};
use crate::os::holder::Identity;
use crate::os::memory::Memory;
use crate::os::span::Span;

const KEY: Key = Key::new(5, 0);
const OWNER: usize = 2;
/// What the owner leaves in memory that it has taken back.
const FREED: u32 = 2;

/// An arena in which two QPs share an SRQ and a CQ, and the processes that use it: a sender for each
/// QP, and the owner.
struct Rig {
    arena: Arc<Arena>,
    processes: [Identity; 3],
    slots: [Extent; 2],
    srq: Extent,
    receives: Extent,
    cq: Extent,
    key: Extent,
    /// Stands for registered memory.
    word: Extent,
    rings: [Extent; 2],
}

fn shape() -> Shape {
    Shape::new(2, 1)
}

/// The buffer of receive `id`, which shows whether the receive was read whole.
fn buffer(id: u64) -> Sge {
    Sge {
        addr: 0x1000 * id,
        length: 8,
        lkey: KEY,
    }
}

impl Rig {
    /// The CQ has `entries`, and holds as many completions.
    fn new(entries: u32) -> Self {
        let arena = Arc::new(Arena::create().unwrap());
        let heap = Heap::new::<Header>(Arc::clone(&arena));
        let allocate = |bytes| heap.allocate(bytes).unwrap();
        let rig = Self {
            arena,
            processes: [1, 2, 3].map(|block| Identity::new(Block(block)).unwrap()),
            slots: [(); 2].map(|()| allocate(size_of::<QpContext>())),
            srq: allocate(size_of::<Receives>()),
            receives: allocate(shape().words() * 8),
            cq: allocate(size_of::<Completions>()),
            key: allocate(size_of::<KeySlot>()),
            word: allocate(4),
            rings: [
                allocate(entries as usize * size_of::<Entry>()),
                allocate(256),
            ],
        };
        rig.srq().set_ring(rig.receives.line(), shape());
        rig.srq().setup.srq.store(1, Relaxed);
        rig.cq().lay_out(Layout {
            ring: rig.rings[0].line(),
            entries,
            stamps: 0,
            parcels: rig.rings[1].line(),
            parcel_words: 32,
            depth: entries,
        });
        let header: &Header = rig.arena.header();
        for (member, slot) in (0..).zip(&rig.slots) {
            let resources = Resources {
                receives: rig.srq.line(),
                cq: rig.cq.line(),
                member,
                ..Resources::default()
            };
            (slot.get::<QpContext>()).occupy(Qpn::new(member), QpType::Rc, resources);
            slot.get::<QpContext>().set_state(QpState::Rts);
            header.qps[member as usize].store(slot.line(), Relaxed);
        }
        assert!(header.keys.insert(KEY.id(), rig.key.line()));
        rig.key.get::<KeySlot>().publish(&Region {
            lkey: Some(KEY),
            rkey: Some(KEY),
            pd: 0,
            access: Access::LOCAL_WRITE,
            start: 0,
            len: 1 << 20,
            backing: Backing::Pages(0),
            qpn: None,
        });
        rig
    }

    fn explore(self, preemptions: usize, body: fn(&Arc<Self>)) {
        let start = std::ptr::from_ref(self.arena.header::<Header>()).addr();
        let rig = Arc::new(self);
        model::explore(start..start + (16 << 20), preemptions, move || body(&rig));
    }

    fn spawn<T: Send + 'static>(
        self: &Arc<Self>,
        body: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Thread<T> {
        let rig = Arc::clone(self);
        model::spawn(move || body(&rig))
    }

    fn host(&self, process: usize) -> ProcessView<'_> {
        ProcessView {
            arena: &self.arena,
            memory: &Memory::Own,
            keys: None,
            owner: None,
            me: &self.processes[process],
        }
    }

    fn srq(&self) -> &Receives {
        self.srq.get()
    }

    fn cq(&self) -> &Completions {
        self.cq.get()
    }

    /// Receive `position` has the id `position + 1`.
    fn post(&self, position: u64) {
        let ring = shape().over(self.receives.slice());
        ring.post(position, position + 1, &[buffer(position + 1)]);
    }

    /// One attempt at a send, as the responder makes it. Gives the id of the receive.
    fn send(&self, sender: usize) -> Result<u64, Refusal> {
        let lane = QpGuard::enter(self.host(sender), self.slots[sender].line())?;
        let record = lane.hold()?.ok_or(Refusal::NoReceive(0))?;
        let id = record.id();
        assert!(record.list().eq([buffer(id)]));
        let mut reservation = lane.reserve()?;
        let bytes = id.to_ne_bytes();
        assert!(reservation.pack(record.list(), Span::from(&bytes[..]).bytes())?);
        let completion = Completion {
            id,
            opcode: CompletionOpcode::Receive,
            len: 8,
            ..Completion::default()
        };
        reservation.publish(&completion, false);
        Ok(id)
    }

    /// The first sender's shortcut to its QP.
    fn shortcut(&self) -> Option<Shortcut> {
        let owner = self.processes[OWNER].holder();
        let peer = Peer::own(Weak::new(), Arc::clone(&self.arena), None, owner);
        let from = (Qpn::default(), QpType::Rc);
        Shortcut::open(&peer, &self.processes[0], from, &QpAttributes::default())
    }

    fn send_by(&self, shortcut: &mut Shortcut) -> Option<()> {
        let label = Label {
            psn: Psn::default(),
            packets: 1,
            service_level: 0,
            immediate: None,
            is_solicited: false,
        };
        shortcut.send(&self.processes[0], label, Span::from(&[0; 8][..]))
    }

    /// Stands for an access to registered memory.
    fn touch(&self) {
        assert_ne!(self.word.get::<AtomicU32>().swap(1, Relaxed), FREED);
    }

    /// The owner's side of a deregistration.
    fn deregister(&self) {
        let host = self.host(OWNER);
        self.key.get::<KeySlot>().withdraw();
        for begun in host.header().pins.uses_of(KEY.id()) {
            while begun.holder(&host).is_some() {
                yield_now();
            }
        }
        self.word.get::<AtomicU32>().swap(FREED, Relaxed);
    }

    /// Takes the completion at `position`, if it is there. Gives its sender and its id.
    fn poll(&self, position: u32) -> Option<(u32, u64)> {
        let arrival = self.cq().read(self.host(OWNER), position)?;
        let Completion { id, len, .. } = arrival.completion;
        assert_eq!(len, 8);
        assert!(arrival.parcel.map(|(piece, _)| piece).eq([buffer(id)]));
        let short = self
            .cq()
            .read_short(Ring::new(self.rings[0].slice()), position);
        assert_eq!(short.map(|short| short.piece), Some(buffer(id)));
        self.cq().release(&arrival);
        self.cq().set_consumed(position + 1, 0);
        Some((arrival.member, id))
    }

    /// Lets both senders try at once while the owner runs `owner`, and then again if they were
    /// refused. Gives what each sent.
    fn race(self: &Arc<Self>, owner: impl FnOnce()) -> [(u32, u64); 2] {
        let senders = [0, 1].map(|sender| (sender, self.spawn(move |rig| rig.send(sender))));
        owner();
        let attempts = senders.map(|(sender, thread)| (sender, thread.join()));
        attempts.map(|(sender, sent)| (sender as u32, sent.or_else(|_| self.send(sender)).unwrap()))
    }

    /// Both receives must have completed, each once, and for the sender that took it.
    fn check_completions(&self, early: Option<(u32, u64)>, mut sent: [(u32, u64); 2]) {
        let mut polled = [early.or_else(|| self.poll(0)), self.poll(1)].map(Option::unwrap);
        polled.sort_by_key(|(_, id)| *id);
        sent.sort_by_key(|(_, id)| *id);
        assert_eq!((polled, sent.map(|(_, id)| id)), (sent, [1, 2]));
        assert_eq!(self.poll(2), None);
    }
}

#[test]
fn a_receive_and_its_completion_cross_whole() {
    Rig::new(4).explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        rig.post(0);
        let early = rig.poll(0);
        let sent = sender.join().ok().map(|id| (0, id));
        assert_eq!(early.or_else(|| rig.poll(0)), sent);
    });
}

#[test]
fn two_senders_lose_and_double_nothing() {
    let rig = Rig::new(4);
    (0..2).for_each(|position| rig.post(position));
    rig.explore(2, |rig| {
        let mut early = None;
        let sent = rig.race(|| early = rig.poll(0));
        rig.check_completions(early, sent);
    });
}

#[test]
fn an_entry_is_not_used_again_before_it_has_been_read() {
    let rig = Rig::new(1);
    (0..2).for_each(|position| rig.post(position));
    rig.send(0).unwrap();
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(1));
        assert_eq!(rig.poll(0), Some((0, 1)));
        match sender.join() {
            Ok(id) => assert_eq!(rig.poll(1), Some((1, id))),
            refused => assert_eq!(refused, Err(Fault::CqOverrun.into())),
        }
    });
}

#[test]
fn one_who_arms_and_finds_nothing_is_woken() {
    let rig = Rig::new(4);
    rig.post(0);
    // Nobody listens to this bell. The count of events is the truth.
    rig.cq().setup.bell.store(2, Relaxed);
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        rig.cq().arm(Arm::Any);
        let sleeps = !rig.cq().has_any(rig.host(OWNER));
        sender.join().unwrap();
        assert!((u32::from(sleeps)..=1).contains(&rig.cq().fired()));
    });
}

#[test]
fn a_limit_that_is_armed_while_a_receive_is_taken_fires_once() {
    let rig = Rig::new(4);
    rig.post(0);
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        rig.srq().arm(1, 1);
        sender.join().unwrap();
        assert_eq!((rig.srq().take_fired(), rig.srq().limit()), (1, 0));
    });
}

#[test]
fn the_locks_of_a_dead_sender_are_taken_over_once() {
    let rig = Rig::new(4);
    (0..2).for_each(|position| rig.post(position));
    let victim = Identity::new(Block(4)).unwrap();
    let host = ProcessView {
        me: &victim,
        ..rig.host(0)
    };
    // It dies with a receive in its record, and the locks of its slot and of the CQ.
    let lane = QpGuard::enter(host, rig.slots[0].line()).unwrap();
    lane.hold().unwrap();
    std::mem::forget(lane.reserve().unwrap());
    std::mem::forget(lane);
    let holder = victim.holder();
    drop(victim);
    // A child that another test is starting has the socket until it execs.
    while !rig.processes[OWNER].is_dead(holder) {
        std::thread::yield_now();
    }
    rig.explore(2, |rig| {
        let sent = rig.race(|| qp_guard::recover(rig.host(OWNER), rig.slots[0].line()));
        rig.check_completions(None, sent);
    });
}

#[test]
fn a_shortcut_and_a_responder_lose_and_double_nothing() {
    let rig = Rig::new(4);
    rig.post(0);
    rig.explore(2, |rig| {
        let mut shortcut = rig.shortcut().unwrap();
        let quick = rig.spawn(move |rig| rig.send_by(&mut shortcut));
        let general = rig.spawn(|rig| rig.send(1).ok());
        rig.post(1);
        let early = rig.poll(0);
        let (quick, general) = (quick.join(), general.join());
        let id = general.unwrap_or_else(|| rig.send(1).unwrap());
        quick.unwrap_or_else(|| _ = rig.send(0).unwrap());
        rig.check_completions(early, [(0, 3 - id), (1, id)]);
    });
}

#[test]
fn opening_a_shortcut_leaves_the_queues_of_a_destroyed_qp_alone() {
    Rig::new(4).explore(3, |rig| {
        let sender = rig.spawn(|rig| drop(rig.shortcut()));
        rig.slots[0].get::<QpContext>().set_state(QpState::Reset);
        while (QpGuard::enter(rig.host(OWNER), rig.slots[0].line()))
            .map(|lane| lane.slot.vacate())
            .is_err()
        {
            yield_now();
        }
        // From here on their memory can be anything else.
        for lock in [&rig.srq().taker.lock, &rig.cq().producer.lock] {
            assert!(lock.replace(0, FREED).is_ok());
        }
        sender.join();
    });
}

#[test]
fn nobody_touches_memory_after_its_deregistration() {
    Rig::new(4).explore(3, |rig| {
        let user = rig.spawn(|rig| {
            let _pin = rig.host(0).pin(KEY.id()).unwrap();
            rig.key.get::<KeySlot>().region().inspect(|_| rig.touch());
        });
        rig.deregister();
        user.join();
    });
}

#[test]
fn a_check_that_was_kept_does_not_outlast_a_deregistration() {
    Rig::new(4).explore(3, |rig| {
        let user = rig.spawn(|rig| {
            let mut pass = LocalMrCache::<false>::new(rig.host(0), &rig.arena);
            let scope = Scope {
                pd: 0,
                qpn: Qpn::default(),
            };
            for _ in 0..2 {
                (pass.open(|| rig.host(0), scope, buffer(1))).inspect(|_| rig.touch());
            }
        });
        rig.deregister();
        user.join();
    });
}
