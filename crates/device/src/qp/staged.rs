//! A QP's part in [staging](crate::link::shm::staging): when it stages, how it waits for the
//! target, and how it takes requests back.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use softverbs_model::{
    DeliveryError, Destination, EventKind, ImmOrInv, Operation, QpAttributes, Qpn, SendFlags,
    SendRequest, Status,
};
use softverbs_os::Fd;
use softverbs_os::mapped_file::MappedFile;
use softverbs_os::span::GatherList;

use super::Qp;
use super::send_queue::SendQueue;
use super::work::{Payload, Work};
use crate::arena::qp_context::ContextId;
use crate::arena::qp_guard::{Purpose, QpGuard};
use crate::arena::staging_ring::{LONGEST, Request};
use crate::link::shm::staging::{Direction, Sender};
use crate::link::shm::{Enclosure, Message, Peer, Presence};
use crate::memory::access::Scope;
use crate::queues::cq::Inbound;
use crate::queues::staging::Rings;

/// The bounds of the requests that a QP carries out itself before it tries staging again. The number
/// grows with each try that fails, until the failures cost little beside those requests: a wait for the
/// target costs as much as twenty of them, and one for a timer as much as a thousand.
const LEAST_PAUSE: u32 = 24;
const MOST_PAUSE_AFTER_A_WAIT: u32 = 384;
const MOST_PAUSE: u32 = 1 << 16;

/// A try has succeeded if it has staged this many.
const GOOD_RUN: u32 = 64;

#[derive(Default)]
pub(super) struct Staging {
    rings: Option<Arc<Rings>>,
    sender: Option<Box<Sender>>,
    /// Whether requests are staged now, and the position of the first of them.
    run: Option<u32>,
    /// Whether some may not have landed, or their CQEs may still wait.
    is_unsettled: bool,
    is_watched: bool,
    /// Set while the timer settles what nobody was waiting for.
    is_timers_turn: bool,
    /// The requests to go until the next try, and until the target is next asked to poll the ring.
    until_try: u32,
    since_asked: u32,
    pause: u32,
}

impl fmt::Debug for Staging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Staging").finish_non_exhaustive()
    }
}

impl Staging {
    /// Whether a request that starts now has none before it in the ring.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        !self.is_unsettled
    }

    /// Starts to take the line of the next entry. The target is probably polling it, and the wait for it
    /// can pass while the request is checked.
    #[inline(always)]
    pub fn prepare(&self) {
        if let (Some(sender), Some(_)) = (&self.sender, self.run) {
            sender.ring().prefetch_to_write(sender.tail());
        }
    }

    fn end_run(&mut self, most_pause: u32) {
        if let Some((first, sender)) = self.run.take().zip(self.sender.as_ref()) {
            self.pause = match sender.head().wrapping_sub(first) >= GOOD_RUN {
                true => LEAST_PAUSE,
                false => (self.pause * 4).clamp(LEAST_PAUSE, most_pause),
            };
            (self.until_try, self.since_asked) = (self.pause, self.pause);
        }
    }

    fn is_for(&self, rings: &Arc<Rings>) -> bool {
        self.rings
            .as_ref()
            .is_some_and(|ours| Arc::ptr_eq(ours, rings))
    }
}

// The requester

impl Qp {
    /// Counts a send or a write that the QP has carried out itself, and starts to stage if it is time.
    pub(super) fn consider_staging(&self, sends: &mut SendQueue) {
        let staging = &mut sends.staging;
        if staging.until_try > 0 || !self.device.adapter.detours.get().is_empty() {
            staging.until_try = staging.until_try.saturating_sub(1);
            return;
        }
        match staging
            .sender
            .as_deref()
            .filter(|sender| sender.ring().is_polled())
        {
            Some(_) if staging.run.is_some() => {}
            Some(sender) => {
                staging.run = Some(sender.tail());
                if !std::mem::replace(&mut staging.is_watched, true) {
                    (self.device.staging).watch(
                        self.this.clone(),
                        Arc::clone(&sender.rings),
                        Direction::Outbound,
                    );
                }
            }
            None if staging.run.is_some() => staging.end_run(MOST_PAUSE),
            None if staging.since_asked < staging.pause.max(LEAST_PAUSE) => {
                staging.since_asked += 1
            }
            None => {
                (staging.since_asked, staging.pause) =
                    (0, (staging.pause * 2).clamp(LEAST_PAUSE, MOST_PAUSE));
                self.offer_staging(sends);
            }
        }
    }

    fn rings(&self, staging: &mut Staging) -> Option<Arc<Rings>> {
        if staging.rings.is_none() {
            staging.rings = Some(Arc::new(Rings::new(
                self.device.quotas.staging.claim(1).ok()?,
            )));
        }
        staging.rings.clone()
    }

    /// Asks the target to poll our ring. Without the memory for one, the QP goes on as it is.
    #[cold]
    fn offer_staging(&self, sends: &mut SendQueue) -> Option<()> {
        let mut enclosure = None;
        if sends.staging.sender.is_none() {
            let rings = self.rings(&mut sends.staging)?;
            let (ring, file) = MappedFile::create("softverbs-staging").ok()?;
            rings.outbound.get_or_init(|| ring);
            self.send_cq.open_outbound(&rings);
            sends.staging.sender = Some(Box::new(Sender::new(rings)));
            enclosure = Some(Enclosure::File(file));
        }
        let QpAttributes {
            dest_qpn, path_mtu, ..
        } = sends.attributes;
        let offer = Message::Staging {
            index: dest_qpn.index(),
            from: self.qpn.get(),
            mtu: path_mtu.bytes(),
        };
        sends
            .route
            .peer
            .as_ref()
            .map(|peer| peer.send_with(offer, enclosure))
    }

    /// Copies a request to the ring, if that is in use and has room. [`Qp::note_staged`] must follow.
    #[inline(always)]
    pub(super) fn stage(
        &self,
        staging: &mut Staging,
        attributes: &QpAttributes,
        request: &SendRequest,
        bytes: GatherList<'_>,
    ) -> Option<()> {
        let (sender, (to, immediate)) = (
            staging.run.and(staging.sender.as_deref_mut())?,
            Request::parts(request.operation)?,
        );
        if !sender.ring().is_polled() || self.is_signaled(request) && self.send_cq.is_armed() {
            return None;
        }
        let staged = Request {
            to,
            immediate,
            is_solicited: request.flags.contains(SendFlags::SOLICITED),
            is_signaled: self.is_signaled(request),
            service_level: attributes.address.service_level,
            psn: attributes.sq_psn,
            ack: sender.rings.landed(),
        };
        let next_psn = staged
            .psn
            .after(attributes.path_mtu.packets(bytes.len() as u32));
        sender.stage(request, &staged, next_psn, bytes)
    }

    /// Counts the request that has just been staged, and leaves its CQE to wait for the target.
    #[inline(always)]
    pub(super) fn note_staged(&self, sends: &mut SendQueue, request: &SendRequest, len: u32) {
        let sent = &self.slot().sent;
        sends.count_sent(sent, sends.attributes.path_mtu.packets(len), len);
        sends.staging.is_unsettled = true;
        let sender = sends.staging.sender.as_deref().expect("it has staged");
        let mut is_left = !sender.ring().is_polled();
        if let Some((completion, slots)) = self.conclude(sent, request, Status::Success, len) {
            self.send_cq
                .complete_when_landed(sender.tail().wrapping_sub(1), completion, slots);
            is_left |= self.send_cq.is_armed();
        }
        // One of the two ends has just stopped polling, and may not have seen this request.
        if is_left {
            self.advance(sends);
        }
    }

    /// The slow path's way to stage, which waits for room. Says whether it has staged.
    pub(super) fn try_staging(&self, sends: &mut SendQueue, work: &Work<'_>) -> bool {
        let is_stageable =
            sends.staging.run.is_some() && Request::parts(work.request.operation).is_some();
        let Some(len) = self
            .measure(work)
            .ok()
            .filter(|len| is_stageable && *len <= LONGEST)
        else {
            return false;
        };
        self.await_target(&mut sends.staging, |sender| sender.has_room(len));
        self.send_cq.catch_up();
        let stage = |bytes: GatherList<'_>| {
            Ok(self.stage(&mut sends.staging, &sends.attributes, work.request, bytes))
        };
        let is_staged = self.gather(work, 0, len, stage) == Ok(Some(()));
        if is_staged {
            self.note_staged(sends, work.request, len);
        }
        is_staged
    }

    /// Spins until the target has done what `is_enough` asks for, or is overdue. Says which.
    fn await_target(&self, staging: &mut Staging, is_enough: impl Fn(&Sender) -> bool) -> bool {
        let Some(sender) = staging
            .sender
            .as_deref_mut()
            .filter(|sender| !is_enough(sender))
        else {
            return true;
        };
        loop {
            sender.refresh();
            if is_enough(sender) || sender.is_overdue() {
                return is_enough(sender);
            }
            // The target may be waiting for us in the same way.
            self.land_inbound(&sender.rings);
        }
    }

    /// Completes the staged requests, or puts those that the target does not land in time back at the
    /// head of the queue. If that has to wait for the target's lock, the engine will try again.
    #[inline(always)]
    pub(super) fn settle(&self, sends: &mut SendQueue) -> bool {
        sends.staging.is_settled() || self.settle_now(sends)
    }

    #[inline(never)]
    fn settle_now(&self, sends: &mut SendQueue) -> bool {
        if self.await_target(&mut sends.staging, |sender| sender.in_flight() == 0) {
            let sender = sends.staging.sender.as_deref().expect("it has staged");
            self.send_cq.settle_outbound(sender.head(), false);
        } else if self.take_back(sends).is_err() {
            let pause = sends.lock_backoff.next_pause();
            self.wake_at(sends, Instant::now() + pause);
            return false;
        }
        (sends.staging.is_unsettled, sends.lock_backoff) = Default::default();
        true
    }

    #[cold]
    fn take_back(&self, sends: &mut SendQueue) -> Result<(), DeliveryError> {
        let (peer, id) = (
            sends.route.peer.clone(),
            ContextId::of_qp(sends.attributes.dest_qpn),
        );
        let guard = match peer
            .as_ref()
            .map(|peer| peer.presence(&self.device.identity))
        {
            Some(Presence::Here(host)) => match QpGuard::enter(host, id, Purpose::Request) {
                Err(DeliveryError::Busy) => return Err(DeliveryError::Busy),
                entered => entered.ok(),
            },
            _ => None,
        };
        let sender = sends.staging.sender.as_deref_mut().expect("it has staged");
        // A target that has died can land no more, and its arena still says how far it came.
        let left = || {
            Some(
                peer.as_ref()?
                    .reach()?
                    .host(peer.as_ref()?, &self.device.identity)
                    .context(id)?
                    .psn(),
            )
        };
        sender.stop(guard.as_ref().map(QpGuard::psn).or_else(left));
        // Once it has the lock again, the target acknowledges what it passes over.
        let (requests, slots) = (
            sender.in_flight(),
            self.send_cq.settle_outbound(sender.head(), true),
        );
        drop(guard);
        let is_costly = sends.staging.is_timers_turn || !sender.ring().is_polled();
        sends.staging.end_run(if is_costly {
            MOST_PAUSE
        } else {
            MOST_PAUSE_AFTER_A_WAIT
        });
        let (sender, attributes) = (
            sends.staging.sender.as_deref_mut().expect("as above"),
            &mut sends.attributes,
        );
        let (mut bytes, mut packets) = (0, 0);
        sender.take_back(|id, flags, staged| {
            let (request, psn, payload) = staged.unwrap_or_else(|| {
                self.fail_for_damage();
                let (operation, destination) =
                    (Operation::Send(ImmOrInv::None), Destination::Connected);
                (
                    SendRequest {
                        id,
                        operation,
                        flags,
                        destination,
                    },
                    attributes.sq_psn,
                    GatherList::new(&[]),
                )
            });
            attributes.sq_psn = psn;
            bytes += payload.len() as u64;
            packets += u64::from(attributes.path_mtu.packets(payload.len() as u32));
            let work = Work {
                request: &request,
                payload: Payload::Inline(payload),
                outstanding: 0,
            };
            sends.waiting.push_front(work.store());
        });
        self.slot().sent.take_back(requests, slots, bytes, packets);
        Ok(())
    }

    fn fail_for_damage(&self) {
        if self.slot().fail() {
            self.facts()
                .error
                .set("its peer has damaged its staged requests");
            self.raise(EventKind::QpFatal);
        }
    }

    /// For a poll that has waited long for an acknowledgement.
    pub(crate) fn hasten_staged(&self) {
        let sends = &mut *self.sends.lock();
        if let Some(sender) = sends.staging.sender.as_deref_mut() {
            self.land_inbound(&sender.rings);
            sender.refresh();
            if sender.in_flight() > 0 && sender.is_overdue() {
                self.advance(sends);
            }
        }
    }

    /// For a program that is about to sleep on the send CQ.
    pub(crate) fn finish_staged(&self) {
        let sends = &mut *self.sends.lock();
        if !sends.staging.is_settled() {
            self.advance(sends);
        }
    }

    /// Carries out what is staged, before the QP changes or ends.
    pub(super) fn drain_staged(&self, sends: &mut SendQueue) {
        if !sends.staging.is_settled() {
            self.device.wait_for(format_args!("QP {}", self.qpn), || {
                self.settle(sends).then_some(()).ok_or(None)
            });
            self.advance(sends);
        }
    }

    /// For the timer, when the target has acknowledged nothing for a while. Says whether to look again.
    pub(crate) fn attend_outbound(&self, rings: &Arc<Rings>, is_idle: bool) -> bool {
        let sends = &mut *self.sends.lock();
        if !sends.staging.is_for(rings) {
            return false;
        }
        if !sends.staging.is_settled() {
            sends.staging.is_timers_turn = true;
            self.advance(sends);
            sends.staging.is_timers_turn = false;
        } else if is_idle {
            (sends.staging.run, sends.staging.is_watched) = (None, false);
        }
        sends.staging.is_watched
    }
}

// The target

impl Qp {
    /// Answers QP `from` of `peer`, which would stage its requests in the ring that `file` holds, or in
    /// the one that it has sent before.
    pub(crate) fn accept_staging(&self, peer: &Arc<Peer>, from: Qpn, mtu: u32, file: Option<Fd>) {
        let sends = &mut *self.sends.lock();
        let is_ours = sends
            .route
            .peer
            .as_ref()
            .is_some_and(|ours| Arc::ptr_eq(ours, peer))
            && (sends.attributes.dest_qpn, sends.attributes.path_mtu.bytes()) == (from, mtu)
            && self.slot().state().responds();
        let Some(receiving) = self.receiving.as_ref().filter(|_| is_ours) else {
            return;
        };
        let Some(rings) = self.rings(&mut sends.staging) else {
            return;
        };
        if let Some(Ok(ring)) = file.map(|file| MappedFile::attach(&file)) {
            rings.inbound.get_or_init(|| ring);
        }
        let inbound = Inbound {
            rings: Arc::clone(&rings),
            context: Arc::clone(&self.slot),
            qp_type: self.qp_type,
            mtu: sends.attributes.path_mtu,
            scope: self.scope(),
            receive_scope: Scope {
                pd: receiving.queue.get().pd,
                ..self.scope()
            },
            member: receiving.cq.member,
            send_member: Arc::ptr_eq(&self.send_cq.cq, &receiving.cq.cq)
                .then_some(self.send_cq.member),
        };
        if rings.inbound.get().is_some() && receiving.cq.open_inbound(inbound) {
            self.device
                .staging
                .watch(self.this.clone(), rings, Direction::Inbound);
        }
    }

    fn land_inbound(&self, rings: &Arc<Rings>) {
        self.receiving
            .as_ref()
            .inspect(|receiving| receiving.cq.land_inbound(rings));
    }

    /// For the timer, when no poll has landed anything for a while. Says whether to look again.
    pub(crate) fn attend_inbound(&self, rings: &Arc<Rings>, is_idle: bool) -> bool {
        (self.receiving.as_ref())
            .is_some_and(|receiving| receiving.cq.attend_inbound(rings, is_idle))
    }

    /// Lands what the peer has staged, and takes no more: the QP is going to ERR or RESET.
    pub(super) fn close_inbound(&self, sends: &SendQueue) {
        if let Some(rings) = &sends.staging.rings {
            while self.attend_inbound(rings, true) {}
            rings.inbound.get().inspect(|ring| ring.detach());
        }
    }
}
