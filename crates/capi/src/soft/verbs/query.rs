//! Queries of the device, its port, and its GID and P_Key tables.
//!
//! They need nothing of a context, so they also answer in a forked child.

use std::mem::offset_of;
use std::sync::Arc;

use super::inherited::device_of_inherited;
use crate::soft::entry::{exported, ops_functions};
use crate::soft::objects::context::find_context;
use crate::support::arguments::{argument, c_string, store_result, store_result_sized};
use crate::support::convention::{OrErrno, OrMinusOne, OrNegative};
use softverbs_abi::*;
use softverbs_device::Adapter;
use softverbs_device::fault::Injector;
use softverbs_model::profile::require;
use softverbs_model::{Error, GidType, LinkLayer, Port, Profile, Result};
use softverbs_os::clock;

/// The faults of a context's adapter. An inherited context can still be queried.
fn injector(context: *const ibv_context) -> Result<Arc<Injector>> {
    match find_context(context) {
        Ok(opened) => Ok(Arc::clone(&opened.context.device.faults)),
        Err(Error::Inherited) => Ok(Arc::clone(&device_of_inherited(context)?.driver.faults)),
        Err(error) => Err(error),
    }
}

fn adapter(context: *const ibv_context) -> Result<Arc<Adapter>> {
    Ok(Arc::clone(&injector(context)?.adapter))
}

fn attributes_of_port(context: *const ibv_context, port: impl Into<u32>) -> Result<ibv_port_attr> {
    Port::check_number(port.into())?;
    let faults = injector(context)?;
    Ok(port_attributes(&faults.adapter, faults.is_port_down()))
}

fn adapter_of_port(context: *const ibv_context, port: impl Into<u32>) -> Result<Arc<Adapter>> {
    Port::check_number(port.into())?;
    adapter(context)
}

fn only_if<T: Zero>(condition: bool, value: T) -> T {
    if condition { value } else { T::ZERO }
}

fn device_attributes(adapter: &Adapter) -> ibv_device_attr {
    let (limits, profile) = (&adapter.limits, adapter.profile());
    let (identity, features) = (&profile.identity, &profile.features);
    let int = |limit: u32| limit as c_int;
    let has_windows = limits.max_mw > 0;
    ibv_device_attr {
        fw_ver: c_string(identity.fw_ver.as_str()),
        node_guid: adapter.guid().to_be(),
        sys_image_guid: adapter.guid().to_be(),
        max_mr_size: limits.mr_size_limit(),
        page_size_cap: !0xfff,
        vendor_id: identity.vendor_id,
        vendor_part_id: identity.vendor_part_id,
        hw_ver: identity.hw_ver,
        max_qp: int(limits.max_qp),
        max_qp_wr: int(limits.max_qp_wr),
        device_cap_flags: profile.advertised.device_cap_flags
            & (IBV_DEVICE_CURR_QP_STATE_MOD
                | IBV_DEVICE_SYS_IMAGE_GUID
                | IBV_DEVICE_RC_RNR_NAK_GEN
                | only_if(features.srq_resize, IBV_DEVICE_SRQ_RESIZE)
                | only_if(has_windows, IBV_DEVICE_MEM_WINDOW)
                | only_if(
                    has_windows && features.type_2_windows,
                    IBV_DEVICE_MEM_WINDOW_TYPE_2B,
                )
                | only_if(features.invalidation, IBV_DEVICE_MEM_MGT_EXTENSIONS)
                | only_if(features.xrc, IBV_DEVICE_XRC)),
        max_sge: int(profile.reported_sges()),
        max_sge_rd: int(limits.max_sge_rd),
        max_cq: int(limits.max_cq),
        max_cqe: int(limits.max_cqe),
        max_mr: int(limits.max_mr),
        max_pd: int(limits.max_pd),
        max_qp_rd_atom: int(limits.max_qp_rd_atom),
        max_qp_init_rd_atom: int(limits.max_qp_init_rd_atom),
        max_res_rd_atom: int(limits.max_qp * limits.max_qp_rd_atom),
        atomic_cap: only_if(features.atomics, IBV_ATOMIC_HCA),
        max_mw: int(limits.max_mw),
        max_mcast_grp: int(limits.max_mcast_grp),
        max_mcast_qp_attach: int(limits.max_mcast_qp_attach),
        max_total_mcast_qp_attach: int(limits.max_total_mcast_qp_attach),
        max_ah: int(limits.max_ah),
        max_srq: int(limits.max_srq),
        max_srq_wr: int(limits.max_srq_wr),
        max_srq_sge: int(limits.max_srq_sge),
        max_pkeys: 1,
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Zero::ZERO
    }
}

fn extended_attributes(adapter: &Adapter) -> ibv_device_attr_ex {
    let orig_attr = device_attributes(adapter);
    let Profile {
        features,
        advertised,
        ..
    } = adapter.profile();
    let ud_odp_caps = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
    let uc_odp_caps = ud_odp_caps | IBV_ODP_SUPPORT_WRITE;
    let rc_odp_caps = uc_odp_caps
        | IBV_ODP_SUPPORT_READ
        | only_if(features.atomics, IBV_ODP_SUPPORT_ATOMIC)
        | only_if(features.flush, IBV_ODP_SUPPORT_FLUSH)
        | only_if(features.atomic_write, IBV_ODP_SUPPORT_ATOMIC_WRITE);
    let odp_caps = ibv_odp_caps {
        general_caps: ((IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT) & advertised.general_odp_caps)
            .into(),
        per_transport_caps: ibv_odp_caps_per_transport_caps {
            rc_odp_caps: rc_odp_caps & advertised.rc_odp_caps,
            uc_odp_caps: uc_odp_caps & advertised.uc_odp_caps,
            ud_odp_caps: ud_odp_caps & advertised.ud_odp_caps,
        },
    };
    let xrc_odp_caps =
        only_if(features.xrc, rc_odp_caps & !IBV_ODP_SUPPORT_RECV) & advertised.xrc_odp_caps;
    ibv_device_attr_ex {
        orig_attr,
        odp_caps: only_if(features.on_demand_paging, odp_caps),
        xrc_odp_caps: only_if(features.on_demand_paging, xrc_odp_caps),
        completion_timestamp_mask: only_if(features.timestamps, u64::MAX),
        // In kHz: the clock counts nanoseconds.
        hca_core_clock: only_if(features.timestamps, 1_000_000),
        device_cap_flags_ex: orig_attr.device_cap_flags.into(),
        max_dm_size: adapter.limits.max_dm_size.into(),
        phys_port_cnt_ex: 1,
        ..Zero::ZERO
    }
}

pub(crate) fn port_attributes(adapter: &Adapter, is_down: bool) -> ibv_port_attr {
    let (port, link) = (&adapter.port, &adapter.profile().port);
    const POLLING: u8 = 2;
    const LINK_UP: u8 = 5;
    let (state, phys_state) = match is_down {
        true => (IBV_PORT_DOWN, POLLING),
        false => (IBV_PORT_ACTIVE, LINK_UP),
    };
    let common = ibv_port_attr {
        state,
        max_mtu: port.max_mtu as u32,
        active_mtu: port.mtu as u32,
        gid_tbl_len: port.gid_tbl_len as c_int,
        port_cap_flags: IBV_PORT_CM_SUP,
        max_msg_sz: link.max_msg_sz,
        pkey_tbl_len: 1,
        lid: port.lid(),
        sm_lid: port.lid(),
        max_vl_num: 1,
        active_width: link.active_width(),
        active_speed: link.speed.code,
        phys_state,
        link_layer: IBV_LINK_LAYER_INFINIBAND,
        ..Zero::ZERO
    };
    match port.link_layer {
        LinkLayer::InfiniBand => common,
        LinkLayer::Ethernet => ibv_port_attr {
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            link_layer: IBV_LINK_LAYER_ETHERNET,
            flags: IBV_QPF_GRH_REQUIRED,
            ..common
        },
    }
}

/// Programs find the empty entries and the end of the table by asking, so neither is logged.
fn gid_entry(port: &Port, index: u32) -> Result<ibv_gid_entry> {
    if index as usize >= port.gid_tbl_len {
        return Err(Error::Expected(libc::EINVAL));
    }
    let entry = port.table.get(index as usize);
    let (gid, gid_type) = entry.ok_or(Error::Expected(libc::ENODATA))?;
    let (gid_type, ndev_ifindex) = match gid_type {
        GidType::RoceV2 => (IBV_GID_TYPE_ROCE_V2, port.interface.index),
        GidType::RoceV1 => (IBV_GID_TYPE_ROCE_V1, port.interface.index),
        GidType::InfiniBand => (IBV_GID_TYPE_IB, 0),
    };
    Ok(ibv_gid_entry {
        gid: ibv_gid { raw: gid.0 },
        gid_index: index,
        port_num: Port::NUMBER.into(),
        gid_type,
        ndev_ifindex,
    })
}

/// The older queries give zeros for an empty entry.
fn gid_entry_or_zeros(port: &Port, index: u32) -> Result<ibv_gid_entry> {
    match gid_entry(port, index) {
        Err(Error::Expected(libc::ENODATA)) => Ok(Zero::ZERO),
        entry => entry,
    }
}

fn check_gid_query(flags: u32, entry_size: usize) -> Result<()> {
    Error::check_range("flags", flags, 0, 0)?;
    Error::check_range(
        "entry_size",
        entry_size as i64,
        size_of::<ibv_gid_entry>() as u32,
        u32::MAX,
    )
}

exported!(
    fn ibv_query_device(context: *mut ibv_context, attr: *mut ibv_device_attr) -> OrErrno {
        // SAFETY: the program gave room for the result.
        unsafe { store_result(attr, "device_attr", device_attributes(&*adapter(context)?)) }
    }

    /// A program that calls this, and not the context's function, has the older structure that ends before
    /// `flags`.
    fn ibv_query_port(context: *mut ibv_context, port: u8, attr: *mut ibv_port_attr) -> OrErrno {
        let attributes = attributes_of_port(context, port)?;
        // SAFETY: the program gave room for the result.
        unsafe {
            store_result_sized(
                attr,
                offset_of!(ibv_port_attr, port_cap_flags2),
                "port_attr",
                attributes,
            )
        }
    }

    /// In units of 100 Mb/s.
    fn ibv_query_port_speed(context: *mut ibv_context, port: u32, speed: *mut u64) -> OrErrno {
        let rate = adapter_of_port(context, port)?.profile().port.rate();
        // SAFETY: the program gave room for the result.
        unsafe { store_result(speed, "port_speed", rate.into()) }
    }

    fn ibv_query_gid(
        context: *mut ibv_context,
        port: u8,
        index: c_int,
        gid: *mut ibv_gid,
    ) -> OrMinusOne {
        let entry = gid_entry_or_zeros(&adapter_of_port(context, port)?.port, index as u32)?;
        // SAFETY: the program gave room for the result.
        unsafe { store_result(gid, "gid", entry.gid) }
    }

    /// A private function that the tools use. It gives 1 for RoCE v2, and otherwise 0.
    fn ibv_query_gid_type(
        context: *mut ibv_context,
        port: u8,
        index: u32,
        gid_type: *mut u32,
    ) -> OrMinusOne {
        let entry = gid_entry_or_zeros(&adapter_of_port(context, port)?.port, index)?;
        // SAFETY: the program gave room for the result.
        unsafe {
            store_result(
                gid_type,
                "type",
                (entry.gid_type == IBV_GID_TYPE_ROCE_V2).into(),
            )
        }
    }

    fn _ibv_query_gid_ex(
        context: *mut ibv_context,
        port: u32,
        index: u32,
        entry: *mut ibv_gid_entry,
        flags: u32,
        entry_size: usize,
    ) -> OrErrno {
        check_gid_query(flags, entry_size)?;
        let found = gid_entry(&adapter_of_port(context, port)?.port, index)?;
        // SAFETY: the program gave room for the result.
        unsafe { store_result_sized(entry, entry_size, "entry", found) }
    }

    fn _ibv_query_gid_table(
        context: *mut ibv_context,
        entries: *mut ibv_gid_entry,
        room: usize,
        flags: u32,
        entry_size: usize,
    ) -> OrNegative<isize> {
        check_gid_query(flags, entry_size)?;
        let port = &adapter(context)?.port;
        if room < port.table.len() {
            return Err(Error::Invalid(
                "max_entries is less than the number of GIDs",
            ));
        }
        for index in 0..port.table.len() {
            let entry = entries.wrapping_byte_add(index * entry_size);
            // SAFETY: the program gave room for so many, and a null array fails at the first.
            unsafe {
                store_result_sized(entry, entry_size, "entries", gid_entry(port, index as u32)?)
            }?;
        }
        Ok(port.table.len() as isize)
    }

    fn ibv_query_pkey(
        context: *mut ibv_context,
        port: u8,
        index: c_int,
        pkey: *mut be16,
    ) -> OrMinusOne {
        adapter_of_port(context, port)?;
        if index != 0 {
            return Err(Error::Expected(libc::EINVAL));
        }
        // SAFETY: the program gave room for the result.
        unsafe { store_result(pkey, "pkey", Port::PKEY.to_be()) }
    }

    fn ibv_get_pkey_index(context: *mut ibv_context, port: u8, pkey: be16) -> OrMinusOne<c_int> {
        adapter_of_port(context, port)?;
        (pkey == Port::PKEY.to_be())
            .then_some(0)
            .ok_or(Error::Expected(libc::ENOENT))
    }
);

ops_functions!(
    fn query_port(
        context: *mut ibv_context,
        port: u8,
        attr: *mut ibv_port_attr,
        size: usize,
    ) -> OrErrno {
        // SAFETY: the program gave room for the result.
        unsafe { store_result_sized(attr, size, "port_attr", attributes_of_port(context, port)?) }
    }

    fn ibv_query_device_ex(
        context: *mut ibv_context,
        _input: *const ibv_query_device_ex_input,
        attr: *mut ibv_device_attr_ex,
        size: usize,
    ) -> OrErrno {
        // SAFETY: the program gave room for the result.
        unsafe { store_result_sized(attr, size, "attr", extended_attributes(&*adapter(context)?)) }
    }

    fn ibv_query_rt_values_ex(context: *mut ibv_context, values: *mut ibv_values_ex) -> OrErrno {
        let features = adapter(context)?.profile().features;
        require!(features.timestamps, "reading the clock")?;
        // SAFETY: the program gave the structure.
        let asked = unsafe { argument(values, "values") }?.comp_mask;
        if asked & !IBV_VALUES_MASK_RAW_CLOCK != 0 {
            return Err(Error::Unknown {
                what: "comp_mask",
                value: asked,
            });
        }
        // As on ConnectX, the whole count of ticks is in the second member.
        let raw_clock = libc::timespec {
            tv_sec: 0,
            tv_nsec: clock() as i64,
        };
        // SAFETY: the program gives room for the result.
        unsafe {
            store_result(
                values,
                "values",
                ibv_values_ex {
                    comp_mask: asked,
                    raw_clock,
                },
            )
        }
    }
);
