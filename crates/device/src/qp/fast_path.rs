//! The fast path, for the commonest request: a send or a write in one piece, on a connection to another
//! process that has carried one before. It stages the request, or writes to pages that the peer
//! shares. It only caches what the slow path has found out, and whatever it declines goes that way.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use softverbs_model::{
    Access, Operation, QpAttributes, QpState, QpType, RemoteAddress, SendFlags, SendRequest, Sge,
    Status,
};
use softverbs_os::arena::ArenaRef;
use softverbs_os::rseq::RseqThread;
use softverbs_os::span::Span;
use softverbs_os::trace;

use super::send_queue::SendQueue;
use super::{Payload, Qp};
use crate::arena::Header;
use crate::arena::qp_context::{ContextId, QpContext};
use crate::arena::qp_guard::QpGuard;
use crate::arena::staging_ring::LONGEST;
use crate::link::shm::Peer;
use crate::memory::access::Scope;
use crate::memory::mr_cache::{Buffer, LocalMrCache, RemoteMrCache};
use crate::runtime::pacing;

/// The bytes of a request that has them in one place.
#[derive(Clone, Copy, Debug)]
pub enum Piece<'a> {
    Registered(Sge),
    Inline(Span<'a, false>),
}

impl Piece<'_> {
    #[inline(always)]
    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Registered(sge) => sge.length,
            Self::Inline(bytes) => bytes.len() as u32,
        }
    }
}

impl<'a> Payload<'a> {
    #[inline]
    pub fn piece(self) -> Option<Piece<'a>> {
        match self {
            Self::Registered(&[sge]) => Some(Piece::Registered(sge)),
            Self::Registered(_) => None,
            Self::Inline(bytes) => bytes
                .spans()
                .next()
                .filter(|first| first.len() == bytes.len())
                .map(Piece::Inline),
        }
    }
}

pub(super) struct FastPath {
    source: LocalMrCache<false>,
    longest: u32,
    /// If the peer's QP takes writes.
    peer: Option<PeerCache>,
}

/// The peer's QP, as it was when it last accepted a write.
struct PeerCache {
    peer: Arc<Peer>,
    context: ArenaRef<QpContext>,
    /// That of its context.
    generation: u32,
    scope: Scope,
    target: RemoteMrCache,
}

impl fmt::Debug for FastPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FastPath").finish_non_exhaustive()
    }
}

impl Qp {
    /// Fills the caches after a slow-path request, so that later ones can take the fast path.
    #[inline]
    pub(super) fn open_fast_path(&self, sends: &mut SendQueue, operation: Operation) {
        let (device, attributes) = (&self.device, &sends.attributes);
        let is_far = |peer: &&Arc<Peer>| peer.block() != self.qpn.block();
        let Some(peer) = sends.route.peer.as_ref().filter(is_far) else {
            return;
        };
        if !matches!(self.qp_type, QpType::Rc | QpType::Uc)
            || !operation.gathers()
            || device.wire.capture.is_some()
        {
            return;
        }
        let fast = sends.fast_path.get_or_insert_with(|| {
            Box::new(FastPath {
                source: LocalMrCache::new(device.host(), &device.arena),
                longest: device.profile().port.max_msg_sz.min(LONGEST),
                peer: None,
            })
        });
        if fast.peer.is_none() && matches!(operation, Operation::Write { .. }) {
            fast.peer = self.look_up_peer(peer, attributes);
        }
        self.consider_staging(sends);
    }

    #[cold]
    fn look_up_peer(&self, peer: &Arc<Peer>, attributes: &QpAttributes) -> Option<PeerCache> {
        let (reach, qpn) = (peer.reach()?, attributes.dest_qpn);
        let line = reach.arena.header::<Header>().qps[qpn.index() as usize].load(Acquire);
        let context = ArenaRef::<QpContext>::find(&reach.arena, |arena| arena.get(line))?;
        // Read first: what changes after this has a later generation.
        let generation = context.generation();
        let is_ready = context.is_reached_as(self.qp_type)
            && context.dest_qpn() == self.qpn
            && context.mtu() == attributes.path_mtu
            && context.access().contains(Access::REMOTE_WRITE);
        is_ready.then(|| PeerCache {
            peer: Arc::clone(peer),
            generation,
            scope: Scope {
                pd: context.pd(),
                qpn,
            },
            target: RemoteMrCache::new(&reach.arena),
            context,
        })
    }

    /// Posts one request, or does nothing.
    #[inline(always)]
    pub fn post_fast(&self, request: &SendRequest, piece: Piece<'_>) -> Option<()> {
        self.run_fast(&mut self.sends.lock(), request, piece)
            .inspect(|()| pacing::sent())
    }

    #[inline(always)]
    pub(super) fn run_fast(
        &self,
        sends: &mut SendQueue,
        request: &SendRequest,
        piece: Piece<'_>,
    ) -> Option<()> {
        let SendQueue {
            fast_path,
            staging,
            attributes,
            waiting,
            ..
        } = sends;
        let FastPath {
            source,
            longest,
            peer,
        } = fast_path.as_deref_mut()?;
        let in_place = match (request.operation, &*peer) {
            (
                Operation::Write {
                    to,
                    immediate: None,
                },
                Some(cache),
            ) if staging.is_settled() => {
                cache.target.prepare(to);
                Some(to)
            }
            _ => None,
        };
        staging.prepare();
        let (slot, len) = (self.slot(), piece.len());
        let is_clear = (1..=*longest).contains(&len)
            && slot.is_in(QpState::Rts)
            && waiting.is_empty()
            && self.slots_used(&slot.sent) < self.capacities.sends
            && !request.flags.contains(SendFlags::FENCE)
            && self.device.adapter.detours.get().is_empty()
            && !trace::is_on();
        is_clear.then_some(())?;
        let buffer = match piece {
            Piece::Inline(bytes) if bytes.len() <= self.capacities.inline as usize => {
                Buffer::unregistered(bytes)
            }
            Piece::Inline(_) => return None,
            Piece::Registered(sge) => source.open(
                || self.device.host(),
                || self.scope().local(sge, Access::empty()),
            )?,
        };
        if self.is_signaled(request) {
            self.send_cq.catch_up();
        }
        if let Some(to) = in_place
            && self
                .write_in_place(peer, attributes, to, buffer.span())
                .is_some()
        {
            drop(buffer);
            slot.sent.posted.increment();
            sends.count_sent(&slot.sent, sends.attributes.path_mtu.packets(len), len);
            if let Some((completion, slots)) =
                self.conclude(&slot.sent, request, Status::Success, len)
            {
                self.send_cq.complete(completion, slots);
            }
            return Some(());
        }
        self.stage(staging, attributes, request, buffer.span().bytes())?;
        drop(buffer);
        slot.sent.posted.increment();
        self.note_staged(sends, request, len);
        Some(())
    }

    /// Writes through our view of the peer's pages, if it shares them.
    #[inline(always)]
    fn write_in_place(
        &self,
        known: &mut Option<PeerCache>,
        attributes: &QpAttributes,
        to: RemoteAddress,
        bytes: Span<'_, false>,
    ) -> Option<()> {
        let (cache, len) = (known.as_mut()?, bytes.len() as u32);
        let reach = cache.peer.reach().filter(|_| !cache.peer.is_gone())?;
        let host = || reach.host(&cache.peer, &self.device.identity);
        cache.target.locate(host, cache.scope, to, len)?;
        let (id, sequences) = (
            ContextId::of_qp(cache.scope.qpn),
            RseqThread::of_this_thread()?,
        );
        let (context, packets) = (&*cache.context, attributes.path_mtu.packets(len));
        let written = QpGuard::write_under_lock(
            &host(),
            (id, context),
            to.rkey,
            sequences,
            #[inline(always)]
            |psn, permit| {
                let is_ready =
                    context.generation() == cache.generation && context.status().is_connected();
                (is_ready && psn == attributes.sq_psn).then_some(())?;
                cache
                    .target
                    .write(permit, sequences, cache.scope, to, bytes)?;
                context.work.received.add(len, packets);
                Some(psn.after(packets))
            },
        );
        if written.is_none() {
            *known = None;
        }
        written
    }
}
