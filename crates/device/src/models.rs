//! The protocols of the arena, and the MR caches, under loom. It tries the ways in which threads
//! can interleave, and the values that a weakly ordered machine may give their loads. Each thread stands
//! for a process, and counts as stopped whenever another runs.
//!
//! The code is the product's, on a real arena: only the atomics are replaced (`tests/loom-std`).

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use loom_std::model::{self, Thread, yield_now};
use softverbs_model::{
    Access, Backing, Completion, CompletionError, CompletionOpcode, DeliveryError, Key, Psn,
    QpState, QpType, Qpn, QpnBlock, Region, Sge,
};
use softverbs_os::arena::Arena;
use softverbs_os::heap::{Heap, HeapBlock};
use softverbs_os::identity::ProcessIdentity;
use softverbs_os::memory::AddressSpace;
use softverbs_os::span::GatherList;
use softverbs_os::thread_state::ThreadId;

use crate::arena::completions::{Arm, SharedCq, SharedCqe};
use crate::arena::keys::KeySlot;
use crate::arena::qp_context::{ContextId, QpContext, Resources};
use crate::arena::qp_guard::{Purpose, QpGuard};
use crate::arena::receives::{RingShape, SharedReceives};
use crate::arena::srq::SrqState;
use crate::arena::staging_ring::{StagedRequest, StagingRing};
use crate::arena::{Header, ProcessView};
use crate::memory::access::KeyScope;
use crate::memory::mr_cache::LocalMrCache;

const KEY: Key = Key::new(5, 0);
const OWNER: usize = 2;

/// What the owner leaves in memory that it has taken back.
const FREED: u32 = 2;

/// The SRQ's rings. They have no entries to spare, so that positions soon come round.
const SHAPES: [RingShape; 2] = [
    RingShape {
        entries: 2,
        sges: 1,
    },
    RingShape {
        entries: 4,
        sges: 1,
    },
];

/// An arena in which two QPs share an SRQ and a CQ, and the processes that use it: a sender for each
/// QP, and the owner.
struct Rig {
    arena: Arc<Arena>,
    processes: [ProcessIdentity; 3],
    /// The owner's memory, as the senders see it.
    remote: AddressSpace,
    contexts: [HeapBlock; 2],
    srq: HeapBlock,
    srq_state: HeapBlock,
    srq_rings: [HeapBlock; 2],
    cq: HeapBlock,
    cq_rings: [HeapBlock; 2],
    key: HeapBlock,
    /// Stands for registered memory.
    word: HeapBlock,
    staging: HeapBlock,
}

/// The buffer of receive `id`, which shows whether the WQE was read whole.
fn buffer(id: u64) -> Sge {
    Sge {
        addr: 0x1000 * id,
        length: 8,
        lkey: KEY,
    }
}

fn staged(psn: u32) -> StagedRequest {
    StagedRequest {
        to: None,
        immediate: Some(psn + 7),
        is_solicited: false,
        is_signaled: true,
        service_level: 0,
        psn: Psn::new(psn),
        ack: 0,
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
            processes: [1, 2, 3].map(|block| ProcessIdentity::new(QpnBlock(block)).unwrap()),
            remote: AddressSpace::of_peer(0, 0),
            contexts: [(); 2].map(|()| allocate(size_of::<QpContext>())),
            srq: allocate(size_of::<SharedReceives>()),
            srq_state: allocate(size_of::<SrqState>()),
            srq_rings: SHAPES.map(|shape| allocate(shape.words() * 8)),
            cq: allocate(size_of::<SharedCq>()),
            cq_rings: [1, 2]
                .map(|times| allocate(times * entries as usize * size_of::<SharedCqe>())),
            key: allocate(size_of::<KeySlot>()),
            word: allocate(4),
            staging: allocate(size_of::<StagingRing>()),
        };
        let srq: &SharedReceives = rig.srq.get();
        srq.ring.store(rig.srq_state.line(), Relaxed);
        srq.sges.store(1, Relaxed);
        srq.srq.store(1, Relaxed);
        rig.srq_state().add_ring(rig.srq_rings[0].line(), SHAPES[0]);
        rig.cq()
            .add_ring(&rig.view(OWNER), rig.cq_rings[0].line(), entries);
        rig.cq().setup.depth.store(entries, Relaxed);
        let header: &Header = rig.arena.header();
        for (member, context) in (0..).zip(&rig.contexts) {
            let resources = Resources {
                receives: rig.srq.line(),
                cq: rig.cq.line(),
                member,
                ..Resources::default()
            };
            (context.get::<QpContext>()).occupy(Qpn::new(member), QpType::Rc, resources);
            context.get::<QpContext>().set_state(QpState::Rts);
            header.qps[member as usize].store(context.line(), Relaxed);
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

    fn view(&self, process: usize) -> ProcessView<'_> {
        let memory = if process == OWNER {
            &AddressSpace::Own
        } else {
            &self.remote
        };
        ProcessView::new(&self.arena, memory, None, &self.processes[process])
    }

    fn srq_state(&self) -> &SrqState {
        self.srq_state.get()
    }

    fn remaining(&self) -> u32 {
        self.srq
            .get::<SharedReceives>()
            .as_srq(&self.view(OWNER))
            .unwrap()
            .remaining()
    }

    fn cq(&self) -> &SharedCq {
        self.cq.get()
    }

    fn post(&self, id: u64) {
        self.post_to(0, id);
    }

    fn post_to(&self, ring: usize, id: u64) {
        let (shape, words) = (SHAPES[ring], self.srq_rings[ring].slice::<AtomicU64>());
        self.srq_state().post(
            &self.view(OWNER),
            shape,
            shape.over(words),
            id,
            &[buffer(id)],
        );
    }

    /// Posts as an SRQ does that has grown.
    fn post_larger(&self, id: u64) {
        self.srq_state()
            .add_ring(self.srq_rings[1].line(), SHAPES[1]);
        self.post_to(1, id);
    }

    fn enter(
        &self,
        process: usize,
        qp: usize,
        purpose: Purpose,
    ) -> Result<QpGuard<'_>, DeliveryError> {
        QpGuard::enter(self.view(process), ContextId(qp as u16), purpose)
    }

    /// One attempt at a send, as the responder makes it. Returns the id of the receive.
    fn send(&self, sender: usize) -> Result<u64, DeliveryError> {
        let guard = self.enter(sender, sender, Purpose::Request)?;
        let wqe = guard.take_receive()?.ok_or(DeliveryError::NoReceive(0))?;
        let (id, list) = (wqe.id(), Vec::from_iter(wqe.list()));
        let opcode = CompletionOpcode::Receive;
        guard.complete(
            &Completion {
                id,
                opcode,
                len: 8 * id as u32,
                ..Completion::default()
            },
            false,
        )?;
        assert_eq!(list, [buffer(id)]);
        Ok(id)
    }

    /// Stands for an access to registered memory.
    fn touch(&self) {
        assert_ne!(self.word.get::<AtomicU32>().swap(1, Relaxed), FREED);
    }

    /// The owner's side of a deregistration.
    fn deregister(&self) {
        let view = self.view(OWNER);
        self.key.get::<KeySlot>().withdraw();
        for begun in view.header().pins.uses_of(KEY.id()) {
            while begun.holder(&view).is_some() {
                yield_now();
            }
        }
        self.word.get::<AtomicU32>().swap(FREED, SeqCst);
    }

    /// Takes the completion at `position`, if it is there. Gives its sender and its id.
    fn poll(&self, position: u32) -> Option<(u32, u64)> {
        self.poll_from(0, position)
    }

    fn poll_from(&self, ring: usize, position: u32) -> Option<(u32, u64)> {
        (self.cq().arrivals(position) > 0).then_some(())?;
        let read = self
            .cq()
            .read(&self.view(OWNER), self.cq_rings[ring].slice(), position);
        let (member, Completion { id, len, .. }) = read.expect("what is committed can be read");
        assert_eq!(u64::from(len), 8 * id);
        self.cq().set_consumed(position + 1, 0);
        Some((member, id))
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
        rig.post(1);
        let early = rig.poll(0);
        let sent = sender.join().ok().map(|id| (0, id));
        assert_eq!(early.or_else(|| rig.poll(0)), sent);
    });
}

#[test]
fn two_senders_lose_and_double_nothing() {
    let rig = Rig::new(4);
    (1..=2).for_each(|id| rig.post(id));
    rig.explore(1, |rig| {
        let mut early = None;
        let sent = rig.race(|| early = rig.poll(0));
        rig.check_completions(early, sent);
    });
}

/// The second sender is never refused, and takes both rings round while the first is stopped.
#[test]
fn a_stopped_sender_holds_up_no_other_and_harms_nothing_later() {
    let rig = Rig::new(2);
    (1..=2).for_each(|id| rig.post(id));
    rig.explore(1, |rig| {
        let others = rig.spawn(|rig| {
            let (mut polled, mut sent) = (Vec::new(), Vec::new());
            for id in 3..=4 {
                sent.push((1, rig.send(1).unwrap()));
                while let Some(completion) = rig.poll(polled.len() as u32) {
                    polled.push(completion);
                }
                rig.post_larger(id);
            }
            (polled, sent)
        });
        let stopped = rig.send(0);
        let (mut polled, mut sent) = others.join();
        sent.push((0, stopped.unwrap()));
        polled.extend(rig.poll(polled.len() as u32));
        polled.sort_unstable();
        sent.sort_unstable();
        assert_eq!(polled, sent);
        assert!(
            sent.iter()
                .all(|(_, id)| sent.iter().filter(|other| other.1 == *id).count() == 1)
        );
        assert_eq!(rig.remaining(), 1);
    });
}

#[test]
fn the_poster_passes_over_a_wqe_that_a_qp_still_holds() {
    let rig = Rig::new(4);
    rig.post(1);
    rig.enter(0, 0, Purpose::Request)
        .unwrap()
        .take_receive()
        .unwrap();
    rig.post(2);
    rig.send(1).unwrap();
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        rig.post(3);
        assert_eq!(
            (rig.remaining(), rig.send(1), sender.join()),
            (1, Ok(3), Ok(1))
        );
    });
}

#[test]
fn an_entry_is_not_used_again_before_it_has_been_read() {
    let rig = Rig::new(1);
    (1..=2).for_each(|id| rig.post(id));
    rig.send(0).unwrap();
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(1));
        assert_eq!(rig.poll(0), Some((0, 1)));
        match sender.join() {
            Ok(id) => assert_eq!(rig.poll(1), Some((1, id))),
            refused => assert_eq!(refused, Err(CompletionError::CqOverrun.into())),
        }
    });
}

#[test]
fn a_cq_that_grows_under_a_sender_has_its_completion_in_one_ring() {
    let rig = Rig::new(1);
    rig.post(1);
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        let first = rig
            .cq()
            .add_ring(&rig.view(OWNER), rig.cq_rings[1].line(), 2);
        let in_old_ring = (first == 1).then(|| rig.poll_from(0, 0));
        assert_eq!(sender.join(), Ok(1));
        assert_eq!(
            in_old_ring.unwrap_or_else(|| rig.poll_from(1, 0)),
            Some((0, 1))
        );
    });
}

#[test]
fn one_who_arms_and_finds_nothing_is_woken() {
    let rig = Rig::new(4);
    rig.post(1);
    // Nobody listens to this bell. The count of events is the truth.
    rig.cq().setup.event_socket_id.store(2, Relaxed);
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        rig.cq().arm(Arm::Any);
        let sleeps = !rig.cq().has_any();
        sender.join().unwrap();
        assert!((u32::from(sleeps)..=1).contains(&rig.cq().fired()));
    });
}

#[test]
fn a_limit_that_is_armed_while_a_receive_is_taken_fires_once() {
    let rig = Rig::new(4);
    rig.post(1);
    rig.explore(3, |rig| {
        let sender = rig.spawn(|rig| rig.send(0));
        rig.srq
            .get::<SharedReceives>()
            .as_srq(&rig.view(OWNER))
            .unwrap()
            .arm(1);
        sender.join().unwrap();
        assert_eq!(
            (rig.srq_state().take_fired(), rig.srq_state().limit()),
            (1, 0)
        );
    });
}

#[test]
fn the_lock_of_a_dead_sender_is_taken_over_once() {
    let rig = Rig::new(4);
    (1..=2).for_each(|id| rig.post(id));
    let victim = ProcessIdentity::new(QpnBlock(4)).unwrap();
    let view = ProcessView {
        me: &victim,
        ..rig.view(0)
    };
    // It dies with a WQE and the lock of its QP.
    let guard = QpGuard::enter(view, ContextId(0), Purpose::Request).unwrap();
    guard.take_receive().unwrap();
    std::mem::forget(guard);
    let holder = victim.tag();
    drop(victim);
    // A child that another test is starting has the socket until it execs.
    while !rig.processes[OWNER].is_dead(holder) {
        std::thread::yield_now();
    }
    rig.explore(2, |rig| {
        let owner = rig.spawn(|rig| drop(rig.enter(OWNER, 0, Purpose::Request)));
        let attempt = rig.send(0);
        owner.join();
        assert_eq!(attempt.or_else(|_| rig.send(0)), Ok(1));
        assert_eq!(
            (rig.poll(0), rig.poll(1), rig.remaining()),
            (Some((0, 1)), None, 1)
        );
    });
}

/// Wherever the sender is, its WQE is completed, held for the flush, or still posted: one of the three.
#[test]
fn a_teardown_takes_the_lock_from_a_stopped_sender_and_loses_no_wqe() {
    let rig = Rig::new(4);
    rig.post(1);
    rig.explore(2, |rig| {
        let sender = rig.spawn(|rig| rig.send(0).is_ok());
        let guard = loop {
            match rig.enter(OWNER, 0, Purpose::Teardown) {
                Ok(guard) => break guard,
                Err(_) => yield_now(),
            }
        };
        let places = || {
            [
                rig.cq().arrivals(0),
                guard.current_receive().is_some().into(),
                rig.remaining(),
            ]
        };
        let (before, has_sent) = (places(), sender.join());
        assert_eq!(
            (before.iter().sum::<u32>(), before[0]),
            (1, has_sent.into())
        );
        assert_eq!(places(), before);
    });
}

#[test]
fn a_staged_request_crosses_whole() {
    Rig::new(4).explore(3, |rig| {
        let sender = rig.spawn(|rig| {
            rig.staging
                .get::<StagingRing>()
                .stage(0, &staged(5), GatherList::new(&[]), 0, false)
        });
        let read = || {
            rig.staging
                .get::<StagingRing>()
                .read(0)
                .map(|(request, _)| request)
        };
        let early = read();
        sender.join();
        assert_eq!(early.or_else(read), Some(staged(5)));
    });
}

/// The target's landing thread and the requester that takes its request back, as each uses the ring and the lock.
#[test]
fn a_staged_request_takes_one_receive_whoever_lands_it() {
    let rig = Rig::new(4);
    (1..=2).for_each(|id| rig.post(id));
    rig.staging
        .get::<StagingRing>()
        .stage(0, &staged(0), GatherList::new(&[]), 0, false);
    rig.explore(2, |rig| {
        let lander = rig.spawn(|rig| {
            let (view, ring) = (rig.view(OWNER), rig.staging.get::<StagingRing>());
            let guard = QpGuard::enter_to_land(
                view,
                ContextId(0),
                view.context(ContextId(0))?,
                ThreadId::current(),
            )?;
            let (request, _) = ring.read(ring.resume(0))?;
            let id = guard.take_receive().ok()??.id();
            guard.set_psn(request.psn.after(1));
            guard.consume();
            guard.commit(false).ok().map(|()| id)
        });
        let guard = loop {
            match rig.enter(0, 0, Purpose::Request) {
                Ok(guard) => break guard,
                Err(_) => yield_now(),
            }
        };
        rig.staging.get::<StagingRing>().restart_at(1);
        let has_landed = guard.psn() == Psn::new(1);
        drop(guard);
        let landed = lander.join();
        assert_eq!(landed.is_some(), has_landed);
        assert_eq!(landed.or_else(|| rig.send(0).ok()), Some(1));
        assert_eq!(rig.remaining(), 1);
    });
}

#[test]
fn nobody_touches_memory_after_its_deregistration() {
    Rig::new(4).explore(3, |rig| {
        let user = rig.spawn(|rig| {
            let _pin = rig.view(OWNER).pin(KEY.id()).unwrap();
            rig.key.get::<KeySlot>().region().inspect(|_| rig.touch());
        });
        rig.deregister();
        user.join();
    });
}

/// A copy tests its permit and stores in one step, as a revoked system call or sequence does.
#[test]
fn a_responder_has_lost_its_permit_once_a_deregistration_returns() {
    Rig::new(4).explore(3, |rig| {
        let user = rig.spawn(|rig| {
            let guard = rig.enter(0, 0, Purpose::Request).unwrap();
            let _pin = guard.view.pin(KEY.id()).unwrap();
            let is_registered = rig.key.get::<KeySlot>().region().is_some();
            let is_freed = rig.word.get::<AtomicU32>().fetch_add(0, SeqCst) == FREED;
            fence(SeqCst);
            assert!(!(is_registered && is_freed && guard.view.is_permitted()));
        });
        rig.deregister();
        user.join();
    });
}

#[test]
fn a_check_that_was_kept_does_not_outlast_a_deregistration() {
    Rig::new(4).explore(3, |rig| {
        let user = rig.spawn(|rig| {
            let mut cache = LocalMrCache::<false>::new(rig.view(OWNER), &rig.arena);
            let wanted = || {
                KeyScope {
                    pd: 0,
                    qpn: Qpn::default(),
                }
                .local(buffer(1), Access::empty())
            };
            for _ in 0..2 {
                cache
                    .open(|| rig.view(OWNER), wanted)
                    .inspect(|_| rig.touch());
            }
        });
        rig.deregister();
        user.join();
    });
}
