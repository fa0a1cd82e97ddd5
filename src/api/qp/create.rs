//! Creating a queue pair from its builder.

use std::marker::PhantomData;
use std::mem::offset_of;
use std::ptr::{NonNull, null_mut};
use std::sync::Arc;

use super::builder::QpOptions;
use super::inner::QpParents;
use super::receive::ReceiveQueue;
use super::send::SendQueue;
use super::{QpInner, QueuePair, QueuePairBuilder};
use crate::api::memory::Scratch;
use crate::api::port::mtu_code;
use crate::api::sys::{Owned, check_ptr};
use crate::api::transport::Transport;
use crate::api::{Error, ObjectId, Port, Result};
use softverbs_abi::*;
use softverbs_model::{Access, AttributeMask, QpState};
use softverbs_os::lock;

/// The inline size of a QP whose builder sets none.
const DEFAULT_INLINE: u32 = 64;

impl<T: Transport> QueuePairBuilder<T> {
    /// Creates a queue pair.
    pub fn build(&self) -> Result<QueuePair<T>> {
        let (options, port) = self.check()?;
        let id = ObjectId::new();
        let (send_member, send_writer) = self.send_cq.add_queue(id, options.send_depth)?;
        let (receive_member, receive_writer) = match &self.srq {
            Some(srq) => (self.receive_cq.add_srq_member(srq)?, None),
            None => {
                let (member, writer) = self.receive_cq.add_queue(id, options.receive_depth)?;
                if T::IS_DATAGRAM {
                    let headers = Scratch::new(&self.pd, writer.ring().slots())?;
                    writer.ring().headers.get_or_init(|| headers);
                }
                (member, Some(writer))
            }
        };
        let (raw, max_inline) = self.create_with_inline()?;
        let (send_index, receive_index) = (send_member.index, receive_member.index);
        let parents = QpParents {
            sends: send_member,
            receives: receive_member,
            srq: self.srq.clone(),
            pd: self.pd.clone(),
        };
        // SAFETY: the QP is new. Its parents hold its PD, its SRQ and its CQs.
        let raw = unsafe { Owned::new(raw, self.pd.device().verbs().ibv_destroy_qp, parents) };
        let inner = QpInner::new(id, raw, options, port);
        if !T::IS_RELIABLE {
            *lock(&send_writer.ring().unreliable) = Arc::downgrade(&inner);
        }
        self.initialise(&inner)?;
        if self.srq.is_some() {
            self.receive_cq.set_srq_user(receive_index, &inner)?;
        }
        let longest = if T::IS_DATAGRAM {
            port.mtu
        } else {
            port.max_message
        };
        Ok(QueuePair {
            cm_connection: None,
            sends: SendQueue::new(&inner, send_writer, send_index, max_inline, longest),
            receives: receive_writer.map(|writer| ReceiveQueue::new(&inner, writer, receive_index)),
            inner,
            transport: PhantomData,
        })
    }

    /// Validates the options. Returns them with the device's defaults filled in, and the port.
    fn check(&self) -> Result<(QpOptions, Port)> {
        let (device, mut options) = (self.pd.device(), self.options);
        let limits = device.limits();
        device.check_owns("the completion queue", self.send_cq.device())?;
        device.check_owns("receive_completions", self.receive_cq.device())?;
        match &self.srq {
            Some(srq) => self.pd.check_owns("shared_receives", srq.pd())?,
            None => {
                Error::check_positive("receive_depth", options.receive_depth, limits.queue_depth)?
            }
        }
        Error::check_positive("send_depth", options.send_depth, limits.queue_depth)?;
        let headers = u32::from(T::IS_DATAGRAM);
        Error::check_positive(
            "segments",
            options.segments,
            limits.segments.saturating_sub(headers),
        )?;
        Error::check("service_level", options.service_level, 15)?;
        Error::check("retries", options.retries, 7)?;
        Error::check("rnr_retries", options.rnr_retries.unwrap_or(0), 6)?;
        Error::check("qkey", options.qkey, u32::MAX >> 1)?;
        let read_depth = *options.read_depth.get_or_insert(limits.read_depth.min(16));
        Error::check("read_depth", read_depth, limits.read_depth)?;
        let port = match options.port {
            Some(number) => device.port(number)?,
            None => device.active_port().map_or_else(|| device.port(1), Ok)?,
        };
        if let Some(mtu) = options.mtu {
            mtu_code(mtu)?;
            Error::check("mtu", mtu, port.mtu)?;
        }
        if options.gid_index.is_some() {
            port.gid(device.context(), options.gid_index)?;
        }
        Ok((options, port))
    }

    /// Creates the QP. No query reports a device's inline limit, so `EINVAL` starts a binary search
    /// for it.
    fn create_with_inline(&self) -> Result<(NonNull<ibv_qp>, u32)> {
        let wanted = self.options.inline.unwrap_or(DEFAULT_INLINE);
        let refusal = match self.create(wanted) {
            Err(
                refusal @ Error::Call {
                    errno: libc::EINVAL,
                    ..
                },
            ) if wanted > 0 => refusal,
            created => return created,
        };
        let destroy = self.pd.device().verbs().ibv_destroy_qp;
        // SAFETY: the QP is new, and nothing else has it.
        let discard = |(qp, _): (NonNull<ibv_qp>, u32)| unsafe { destroy(qp.as_ptr()) };
        let fits = |inline| self.create(inline).map(discard).is_ok();
        if !fits(0) {
            return Err(refusal);
        }
        let (mut most, mut too_much) = (0, wanted);
        while too_much - most > 1 {
            let between = most + (too_much - most) / 2;
            match fits(between) {
                true => most = between,
                false => too_much = between,
            }
        }
        Error::check("inline", self.options.inline.unwrap_or(0), most)?;
        self.create(most)
    }

    /// Creates a QP that asks for `inline` bytes. Also returns the inline size that it got.
    fn create(&self, inline: u32) -> Result<(NonNull<ibv_qp>, u32)> {
        let (options, context) = (&self.options, self.pd.device().context());
        let own = u32::from(self.srq.is_none());
        let mut attr = ibv_qp_init_attr_ex {
            send_cq: self.send_cq.as_ptr(),
            recv_cq: self.receive_cq.as_ptr(),
            srq: self.srq.as_ref().map_or(null_mut(), |srq| srq.as_ptr()),
            cap: ibv_qp_cap {
                max_send_wr: options.send_depth,
                max_recv_wr: own * options.receive_depth,
                max_send_sge: options.segments,
                max_recv_sge: own * (options.segments + u32::from(T::IS_DATAGRAM)),
                max_inline_data: inline,
            },
            qp_type: T::TYPE,
            ..Zero::ZERO
        };
        // SAFETY: the PD, CQs and SRQ are live. `ibv_qp_init_attr` is a prefix of
        // `ibv_qp_init_attr_ex`, and `extensions` has checked that the table includes
        // `create_qp_ex`.
        let created = unsafe {
            if options.has_placement {
                attr.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
                attr.pd = self.pd.as_ptr();
                attr.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE | IBV_QP_EX_WITH_FLUSH;
                let extensions = context.extensions(offset_of!(verbs_context, create_qp_ex));
                let lacking = Error::invalid("placement_operations", "are beyond this device");
                let create = extensions.and_then(|table| (*table).create_qp_ex);
                match check_ptr(
                    "ibv_create_qp_ex",
                    create.ok_or(lacking.clone())?(context.as_ptr(), &mut attr),
                ) {
                    Err(Error::Call {
                        errno: libc::EOPNOTSUPP,
                        ..
                    }) => Err(lacking),
                    created => created,
                }
            } else {
                let create = context.verbs.ibv_create_qp;
                check_ptr(
                    "ibv_create_qp",
                    create(self.pd.as_ptr(), (&raw mut attr).cast()),
                )
            }
        };
        Ok((created?, attr.cap.max_inline_data))
    }

    /// Moves a connected QP to INIT, and a UD QP to RTS. The QP allows every remote operation, so
    /// the MRs alone decide what a peer may do.
    fn initialise(&self, inner: &QpInner) -> Result<()> {
        let mut access = Access::REMOTE_WRITE;
        access.set(Access::REMOTE_READ, T::IS_RELIABLE);
        access.set(
            Access::REMOTE_ATOMIC,
            T::IS_RELIABLE && self.pd.device().limits().has_atomics,
        );
        access.set(Access::FLUSH_GLOBAL, self.options.has_placement);
        let attr = ibv_qp_attr {
            port_num: inner.port.number,
            qp_access_flags: access.bits(),
            qkey: self.options.qkey,
            sq_psn: inner.psn,
            ..Zero::ZERO
        };
        let port_mask = AttributeMask::PKEY_INDEX | AttributeMask::PORT;
        if !T::IS_DATAGRAM {
            return inner.enter(QpState::Init, attr, port_mask | AttributeMask::ACCESS_FLAGS);
        }
        inner.enter(QpState::Init, attr, port_mask | AttributeMask::QKEY)?;
        inner.enter(QpState::Rtr, attr, AttributeMask::empty())?;
        inner.enter(QpState::Rts, attr, AttributeMask::SQ_PSN)
    }
}
