//! Asks one of the system's devices for what the checker needs to know of it.

use std::ffi::CStr;

use crate::intercept::Verbs;
use softverbs_abi::*;
use softverbs_model::profile::Quirks;
use softverbs_model::{Gid, GidType, Interface, Limits, LinkLayer, Port};
use softverbs_observe::events::Device;

/// An address vector has eight bits for the index of a GID.
const MAX_GIDS: c_int = 256;

/// # Safety
/// `context` is an open context of `verbs`.
pub unsafe fn describe(verbs: &Verbs, context: *mut ibv_context) -> Option<Device> {
    let mut attr = ibv_device_attr::ZERO;
    // SAFETY: the context and its device are live, and `attr` can be written.
    let (device, ports) = unsafe {
        ((verbs.ibv_query_device)(context, &mut attr) == 0).then_some(())?;
        let ports = (1..=attr.phys_port_cnt).map(|number| port(verbs, context, number));
        (&*(*context).device, ports.collect::<Option<Vec<_>>>()?)
    };
    let (ports, lids) = ports.into_iter().unzip();
    let name = device.name.map(|byte| byte.to_ne_bytes()[0]);
    Some(Device {
        name: CStr::from_bytes_until_nul(&name)
            .ok()?
            .to_string_lossy()
            .into(),
        limits: limits(&attr),
        ports,
        lids,
        is_iwarp: device.transport_type == IBV_TRANSPORT_IWARP,
        quirks: Quirks::default(),
    })
}

/// It has no limit for device memory or completion vectors, which are not among these attributes.
fn limits(attr: &ibv_device_attr) -> Limits {
    macro_rules! limits {
        ($($name:ident)*) => {
            Limits {
                $($name: attr.$name as _,)*
                max_dm_size: u32::MAX,
                num_comp_vectors: u32::MAX,
            }
        };
    }
    limits! {
        max_qp max_qp_wr max_sge max_sge_rd max_cq max_cqe max_mr max_mr_size max_mw max_pd max_ah max_srq
        max_srq_wr max_srq_sge max_qp_rd_atom max_qp_init_rd_atom max_mcast_grp max_mcast_qp_attach
        max_total_mcast_qp_attach
    }
}

/// A port and its LID.
///
/// # Safety
/// As for [`describe`].
unsafe fn port(verbs: &Verbs, context: *mut ibv_context, number: u8) -> Option<(Port, u16)> {
    let mut attr = ibv_port_attr::ZERO;
    // SAFETY: the context is live, and `attr` can be written.
    let mut table: Vec<_> = unsafe {
        ((verbs.ibv_query_port)(context, number, &mut attr) == 0).then_some(())?;
        (0..attr.gid_tbl_len.min(MAX_GIDS))
            .map(|index| gid(verbs, context, number, index))
            .collect()
    };
    let is_empty = |(gid, _): &(Gid, _)| *gid == Gid::default();
    while table.pop_if(|entry| is_empty(entry)).is_some() {}
    let mut gids = Vec::from_iter(
        table
            .iter()
            .filter(|entry| !is_empty(entry))
            .map(|(gid, _)| *gid),
    );
    gids.dedup();
    let port = Port {
        link_layer: match attr.link_layer {
            IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
            _ => LinkLayer::InfiniBand,
        },
        interface: Interface::default(),
        gids,
        table,
        gid_tbl_len: attr.gid_tbl_len as usize,
        mtu: attr.active_mtu.try_into().unwrap_or_default(),
        max_mtu: attr.max_mtu.try_into().unwrap_or_default(),
    };
    Some((port, attr.lid))
}

/// An entry of a GID table, or zeros if it is empty.
///
/// # Safety
/// As for [`describe`].
unsafe fn gid(verbs: &Verbs, context: *mut ibv_context, port: u8, index: c_int) -> (Gid, GidType) {
    let mut entry = ibv_gid_entry::ZERO;
    // SAFETY: the context is live, and `entry` can be written.
    unsafe {
        let size = size_of::<ibv_gid_entry>();
        // rdma-core has the first query since version 32.
        if (verbs._ibv_query_gid_ex)(context, port.into(), index as u32, &mut entry, 0, size)
            == libc::EOPNOTSUPP
        {
            (verbs.ibv_query_gid)(context, port, index, &mut entry.gid);
        }
    }
    let gid_type = match entry.gid_type {
        IBV_GID_TYPE_ROCE_V1 => GidType::RoceV1,
        IBV_GID_TYPE_ROCE_V2 => GidType::RoceV2,
        _ => GidType::InfiniBand,
    };
    (Gid(entry.gid.raw), gid_type)
}
