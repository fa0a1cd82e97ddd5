//! Turns the C structures of requests and attributes into the model's values. Both our device and the
//! events use these.

use super::arguments::argument;
use softverbs_abi::*;
use softverbs_model::transition::QpChange;
use softverbs_model::{
    Access, AddressVector, Atomic, AttributeMask, Bind, Capacities, Error, Gid, GlobalRoute,
    ImmOrInv, Key, Mtu, Operation, Psn, QpAttributes, QpState, Qpn, RemoteAddress, Result,
};

pub fn address_vector(attr: &ibv_ah_attr) -> AddressVector {
    let route = GlobalRoute {
        destination: Gid(attr.grh.dgid.raw),
        flow_label: attr.grh.flow_label,
        source_index: attr.grh.sgid_index,
        hop_limit: attr.grh.hop_limit,
        traffic_class: attr.grh.traffic_class,
    };
    AddressVector {
        global: (attr.is_global != 0).then_some(route),
        lid: attr.dlid,
        service_level: attr.sl,
        path_bits: attr.src_path_bits,
        rate: attr.static_rate,
        port: attr.port_num,
    }
}

pub fn capacities(cap: &ibv_qp_cap) -> Capacities {
    Capacities {
        sends: cap.max_send_wr,
        receives: cap.max_recv_wr,
        send_sges: cap.max_send_sge,
        receive_sges: cap.max_recv_sge,
        inline: cap.max_inline_data,
    }
}

/// The change that `ibv_modify_qp` is asked for. A member that the mask does not name may hold anything.
pub fn qp_change(attr: &ibv_qp_attr, mask: c_int) -> Result<QpChange> {
    let mask = AttributeMask::from_bits_retain(mask as u32);
    let given = |flag, value: u32| mask.contains(flag).then_some(value);
    let path_mtu = given(AttributeMask::PATH_MTU, attr.path_mtu).map(Mtu::try_from);
    let attributes = QpAttributes {
        notify_drained: attr.en_sqd_async_notify != 0,
        access: Access::from_bits_truncate(attr.qp_access_flags),
        pkey_index: attr.pkey_index,
        port: attr.port_num,
        qkey: attr.qkey,
        address: address_vector(&attr.ah_attr),
        path_mtu: path_mtu.transpose()?.unwrap_or_default(),
        timeout: attr.timeout,
        retry_count: attr.retry_cnt,
        rnr_retry: attr.rnr_retry,
        rq_psn: Psn::new(attr.rq_psn),
        max_rd_atomic: attr.max_rd_atomic,
        min_rnr_timer: attr.min_rnr_timer,
        sq_psn: Psn::new(attr.sq_psn),
        max_dest_rd_atomic: attr.max_dest_rd_atomic,
        dest_qpn: Qpn::new(attr.dest_qp_num),
    };
    let dest_qpn = given(AttributeMask::DEST_QPN, attr.dest_qp_num).unwrap_or(0);
    Error::check_range("dest_qp_num", dest_qpn, 0, Qpn::MULTICAST.get())?;
    let state = |flag, value| given(flag, value).map_or(Ok(QpState::Reset), QpState::try_from);
    Ok(QpChange {
        mask,
        state: state(AttributeMask::STATE, attr.qp_state)?,
        assumed_state: state(AttributeMask::CUR_STATE, attr.cur_qp_state)?,
        attributes,
    })
}

#[inline(always)]
pub fn remote_address(rkey: u32, address: u64) -> RemoteAddress {
    RemoteAddress {
        address,
        rkey: Key(rkey),
    }
}

/// The operation of a work request.
///
/// # Safety
/// `wr` is a request with the members that its opcode calls for. An older program's structure ends before
/// the others, so it is never borrowed whole.
#[inline(always)]
pub unsafe fn operation(wr: *const ibv_send_wr) -> Result<Operation> {
    // SAFETY: the caller guarantees each member that is read for this opcode.
    unsafe {
        let immediate = (*wr).imm_data;
        let target = || remote_address((*wr).wr.rdma.rkey, (*wr).wr.rdma.remote_addr);
        let operands = || (*wr).wr.atomic;
        let atomic = |atomic| Operation::Atomic {
            at: remote_address(operands().rkey, operands().remote_addr),
            atomic,
        };
        Ok(match (*wr).opcode {
            IBV_WR_SEND => Operation::Send(ImmOrInv::None),
            IBV_WR_SEND_WITH_IMM => Operation::Send(ImmOrInv::Immediate(immediate)),
            IBV_WR_SEND_WITH_INV => Operation::Send(ImmOrInv::Invalidate(Key(immediate))),
            IBV_WR_RDMA_WRITE => Operation::Write {
                to: target(),
                immediate: None,
            },
            IBV_WR_RDMA_WRITE_WITH_IMM => Operation::Write {
                to: target(),
                immediate: Some(immediate),
            },
            IBV_WR_RDMA_READ => Operation::Read { from: target() },
            IBV_WR_ATOMIC_CMP_AND_SWP => atomic(Atomic::CompareSwap {
                compare: operands().compare_add,
                swap: operands().swap,
            }),
            IBV_WR_ATOMIC_FETCH_AND_ADD => atomic(Atomic::FetchAdd(operands().compare_add)),
            IBV_WR_LOCAL_INV => Operation::LocalInvalidate(Key(immediate)),
            IBV_WR_BIND_MW => {
                let ibv_send_wr_bind_mw {
                    mw,
                    rkey,
                    bind_info,
                } = (*wr).bind_mw;
                bind(mw, IBV_MW_TYPE_2, Key(rkey), &bind_info)?
            }
            IBV_WR_FLUSH | IBV_WR_ATOMIC_WRITE => {
                return Err(Error::Unsupported(
                    "a flush or an atomic write, except through ibv_wr_*,",
                ));
            }
            IBV_WR_TSO => return Err(Error::Unsupported("segmentation offload")),
            value => {
                return Err(Error::Unknown {
                    what: "opcode",
                    value,
                });
            }
        })
    }
}

/// The operation that binds a window of type `wanted`, with the tag of `rkey`. As in a WQE, the window
/// and the region are named by their keys, so a bad one is reported by a completion.
///
/// # Safety
/// `mw` and the region of `info` are null or can be read.
pub unsafe fn bind(
    mw: *mut ibv_mw,
    wanted: u32,
    rkey: Key,
    info: &ibv_mw_bind_info,
) -> Result<Operation> {
    // SAFETY: the caller guarantees that `mw` is null or can be read.
    let window = unsafe { argument(mw, "mw") }?;
    if window.type_ != wanted {
        return Err(Error::Invalid(
            "a type 1 window is bound by ibv_bind_mw, and a type 2 window by a work request",
        ));
    }
    let region = match info.length {
        0 => Key::default(),
        // SAFETY: the caller guarantees that the region is null or can be read.
        _ => Key(unsafe { argument(info.mr, "bind_info.mr") }?.lkey),
    };
    let allowed =
        Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC | Access::ZERO_BASED;
    Ok(Operation::Bind(Bind {
        key: Key::new(Key(window.rkey).id(), rkey.0 as u8),
        region,
        address: info.addr,
        len: info.length,
        access: Access::from_bits_truncate(info.mw_access_flags) & allowed,
    }))
}

/// The operation of `ibv_wr_flush`.
pub fn flush(at: RemoteAddress, len: usize, placement: u8, level: u8) -> Result<Operation> {
    let placements = IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT;
    Error::check_range("the flush type", placement, 1, placements.into())?;
    Error::check_range("the flush level", level, 0, IBV_FLUSH_MR.into())?;
    let len = u32::try_from(len)
        .map_err(|_| Error::Invalid("a flush covers less than 4 GiB, or the whole region"));
    Ok(Operation::Flush {
        at,
        len: (level == IBV_FLUSH_RANGE).then_some(len).transpose()?,
        placement: Access::from_bits_truncate(u32::from(placement) * Access::FLUSH_GLOBAL.bits()),
    })
}
