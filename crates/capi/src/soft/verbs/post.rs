//! Posting lists of work requests.

use std::sync::Arc;

use crate::support::decode;
use arrayvec::ArrayVec;

use crate::soft::entry::ops_functions;
use crate::soft::faults::data_path_object;
use crate::soft::objects::queues::QpObject;
use crate::soft::objects::table::from_pointer;
use crate::support::arguments::{array, inline_data};
use crate::support::convention::OrErrno;
use softverbs_abi::*;
use softverbs_device::{AddressHandle, Payload, Piece, Poster, Qp, ReceivePoster, Srq};
use softverbs_model::injection::FaultableCall;
use softverbs_model::{
    Destination, Error, ImmOrInv, Key, MAX_SGE, Operation, QpType, Qpn, Quantity, RemoteAddress,
    Result, SendFlags, SendRequest, UdDestination,
};
use softverbs_os::span::{GatherList, Span};

/// Where a datagram goes.
///
/// # Safety
/// `ah` is null or a live address handle.
#[inline]
pub unsafe fn ud_destination(ah: *mut ibv_ah, qpn: u32, qkey: u32) -> Result<Destination> {
    // SAFETY: the caller guarantees that `ah` is null or live.
    let address = unsafe { from_pointer::<AddressHandle>(ah) }?.address;
    Ok(Destination::Datagram(UdDestination {
        address,
        qpn: Qpn::new(qpn),
        qkey,
    }))
}

/// If `wr` is a send or a write with one SGE, passes it to `post`, which is the fast path.
///
/// # Safety
/// As for [`post_send`].
#[inline(always)]
unsafe fn try_post_fast(
    wr: *const ibv_send_wr,
    post: impl FnOnce(&SendRequest, Piece<'_>) -> Option<()>,
) -> Option<()> {
    // SAFETY: the caller guarantees the request, and only the members that its opcode calls for are read.
    unsafe {
        // A request that moves no bytes need not have a valid list.
        let is_send_or_write = matches!(
            (*wr).opcode,
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM
        );
        if !is_send_or_write || (*wr).num_sge != 1 {
            return None;
        }
        let (sge, flags) = (*(*wr).sg_list.as_ref()?, (*wr).send_flags);
        let piece = match flags & IBV_SEND_INLINE {
            0 => Piece::Registered(sge),
            _ => Piece::Inline(inline_data(sge.addr, sge.length).ok()?),
        };
        let request = |operation| SendRequest {
            id: (*wr).wr_id,
            operation,
            flags: SendFlags::from_bits_truncate(flags),
            destination: Destination::Connected,
        };
        // Two calls, so that each is compiled for its operation.
        let imm_or_inv = match (*wr).opcode {
            IBV_WR_SEND => ImmOrInv::None,
            IBV_WR_SEND_WITH_IMM => ImmOrInv::Immediate((*wr).imm_data),
            opcode @ (IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM) => {
                let immediate = (opcode != IBV_WR_RDMA_WRITE).then(|| (*wr).imm_data);
                return post(
                    &request(Operation::Write {
                        to: rdma_target(wr),
                        immediate,
                    }),
                    piece,
                );
            }
            _ => return None,
        };
        post(&request(Operation::Send(imm_or_inv)), piece)
    }
}

/// # Safety
/// `wr` is a read or a write.
#[inline(always)]
unsafe fn rdma_target(wr: *const ibv_send_wr) -> RemoteAddress {
    // SAFETY: the caller guarantees that `wr` is a read or a write, which have `wr.rdma`.
    let rdma = unsafe { (*wr).wr.rdma };
    RemoteAddress {
        address: rdma.remote_addr,
        rkey: Key(rdma.rkey),
    }
}

/// # Safety
/// `wr` is a request, with the members that its opcode and the QP's type call for. An older program's
/// structure ends before the others, so it is never borrowed whole.
#[inline(never)]
unsafe fn post_send(qp: &Qp, poster: &mut Poster<'_>, wr: *const ibv_send_wr) -> Result<()> {
    // SAFETY: the caller guarantees the request, and only the members that its opcode calls for are read.
    unsafe {
        let (operation, flags) = (decode::operation(wr)?, (*wr).send_flags);
        let destination = match qp.qp_type {
            QpType::Ud if operation.is_possible_on(QpType::Ud) => ud_destination(
                (*wr).wr.ud.ah,
                (*wr).wr.ud.remote_qpn,
                (*wr).wr.ud.remote_qkey,
            )?,
            QpType::XrcSend => Destination::Srq(Qpn::new((*wr).qp_type.xrc.remote_srqn)),
            _ => Destination::Connected,
        };
        let request = SendRequest {
            id: (*wr).wr_id,
            operation,
            flags: SendFlags::from_bits_truncate(flags),
            destination,
        };
        let count = if operation.gathers() || operation.scatters() {
            (*wr).num_sge
        } else {
            0
        };
        let list = array(
            (*wr).sg_list,
            count,
            qp.capacities.send_sges,
            Quantity::NumSge,
        )?;
        qp.admit(&operation, list.len())?;
        let mut spans = ArrayVec::<_, MAX_SGE>::new();
        let is_inline = flags & IBV_SEND_INLINE != 0;
        if is_inline && operation.scatters() {
            return Err(Error::INLINE_READ);
        }
        let payload = if is_inline && operation.gathers() {
            for sge in list {
                spans.push(inline_data(sge.addr, sge.length)?);
            }
            Payload::Inline(GatherList::new(&spans))
        } else {
            Payload::Registered(list)
        };
        poster.post(&request, payload)
    }
}

/// # Safety
/// As for [`post_send`].
#[inline(always)]
unsafe fn post_single_fast(qp: &Qp, wr: *const ibv_send_wr) -> Option<()> {
    // SAFETY: the caller guarantees the request.
    unsafe {
        try_post_fast(
            wr,
            #[inline(always)]
            |request, piece| qp.post_fast(request, piece),
        )
    }
}

/// Offers a short inline send of several SGEs, such as a header and its payload, to the fast path as one
/// piece.
///
/// # Safety
/// As for [`post_send`].
#[inline(never)]
unsafe fn post_joined_fast(qp: &Qp, wr: *const ibv_send_wr) -> Option<()> {
    // SAFETY: the caller guarantees the request, and a send has the bytes that its inline SGEs name.
    unsafe {
        let is_inline_send = (*wr).opcode == IBV_WR_SEND && (*wr).send_flags & IBV_SEND_INLINE != 0;
        (is_inline_send && (*wr).num_sge > 1).then_some(())?;
        let most = qp.capacities.send_sges;
        let (mut room, mut len) = ([0; 128], 0);
        for sge in array((*wr).sg_list, (*wr).num_sge, most, Quantity::NumSge).ok()? {
            let part = room[len..].get_mut(..sge.length as usize)?;
            len += part.len();
            GatherList::new(&[inline_data(sge.addr, sge.length).ok()?]).copy_to(Span::from(part));
        }
        let request = SendRequest {
            id: (*wr).wr_id,
            operation: Operation::Send(ImmOrInv::None),
            flags: SendFlags::from_bits_truncate((*wr).send_flags),
            destination: Destination::Connected,
        };
        qp.post_fast(&request, Piece::Inline(Span::from(&room[..len])))
    }
}

/// Posts the list from `*cursor` on, and leaves `cursor` at the request that fails.
///
/// # Safety
/// The list is valid.
#[inline(never)]
unsafe fn post_sends(qp: &Qp, cursor: &mut *mut ibv_send_wr) -> Result<()> {
    // SAFETY: the caller guarantees each request of the list.
    unsafe {
        let (mut poster, is_list) = (qp.poster(), !(**cursor).next.is_null());
        while !cursor.is_null() {
            let try_fast_path = |request: &_, piece: Piece<'_>| poster.post_fast(request, piece);
            if !is_list || try_post_fast(*cursor, try_fast_path).is_none() {
                post_send(qp, &mut poster, *cursor)?;
            }
            *cursor = (**cursor).next;
        }
    }
    Ok(())
}

/// Like [`post_sends`], but for receives.
///
/// # Safety
/// The list is valid.
#[inline(always)]
unsafe fn post_receives(
    poster: &mut ReceivePoster<'_>,
    cursor: &mut *mut ibv_recv_wr,
) -> Result<()> {
    // SAFETY: the caller guarantees each request of the list.
    while let Some(wr) = unsafe { cursor.as_ref() } {
        // SAFETY: a valid request has `num_sge` entries at `sg_list`.
        let list = unsafe { array(wr.sg_list, wr.num_sge, MAX_SGE as u32, Quantity::NumSge) }?;
        poster.post(wr.wr_id, list)?;
        *cursor = wr.next;
    }
    Ok(())
}

/// Runs `post` on a list that is not empty. On an error, the request that has failed is stored in `bad_wr`.
///
/// # Safety
/// `bad_wr` is null or can be written.
#[inline(always)]
unsafe fn post_list<W>(
    mut cursor: *mut W,
    bad_wr: *mut *mut W,
    post: impl FnOnce(&mut *mut W) -> Result<()>,
) -> Result<()> {
    if cursor.is_null() {
        return Ok(());
    }
    let posted = post(&mut cursor);
    if posted.is_err() && !bad_wr.is_null() {
        // SAFETY: the pointer is not null, so the caller guarantees that it can be written.
        unsafe { bad_wr.write(cursor) };
    }
    posted
}

ops_functions!(
    fn ibv_post_send(
        qp: *mut ibv_qp,
        wr: *mut ibv_send_wr,
        bad_wr: *mut *mut ibv_send_wr,
    ) -> OrErrno {
        // SAFETY: the inline caller has followed `qp`, and the program gave the rest.
        unsafe {
            post_list(wr, bad_wr, |cursor| {
                let qp =
                    data_path_object::<QpObject>(qp, const { FaultableCall::of("ibv_post_send") })?
                        .regular()?;
                if (**cursor).next.is_null()
                    && (post_single_fast(qp, *cursor).is_some()
                        || post_joined_fast(qp, *cursor).is_some())
                {
                    return Ok(());
                }
                post_sends(qp, cursor)
            })
        }
    }

    fn ibv_post_recv(
        qp: *mut ibv_qp,
        wr: *mut ibv_recv_wr,
        bad_wr: *mut *mut ibv_recv_wr,
    ) -> OrErrno {
        // SAFETY: the inline caller has followed `qp`, and the program gave the rest.
        unsafe {
            post_list(wr, bad_wr, |cursor| {
                data_path_object::<QpObject>(qp, const { FaultableCall::of("ibv_post_recv") })?
                    .regular()?
                    .post_receives(|poster| post_receives(poster, cursor))
            })
        }
    }

    fn ibv_post_srq_recv(
        srq: *mut ibv_srq,
        wr: *mut ibv_recv_wr,
        bad_wr: *mut *mut ibv_recv_wr,
    ) -> OrErrno {
        // SAFETY: the inline caller has followed `srq`, and the program gave the rest.
        unsafe {
            post_list(wr, bad_wr, |cursor| {
                let queue = data_path_object::<Arc<Srq>>(
                    srq,
                    const { FaultableCall::of("ibv_post_srq_recv") },
                )?;
                post_receives(&mut queue.poster(), cursor)
            })
        }
    }
);
