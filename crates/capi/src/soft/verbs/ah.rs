//! Address vectors and address handles.

use crate::soft::entry::exported;
use crate::soft::objects::context::find_context;
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::table;
use crate::support::arguments::{argument, store_result};
use crate::support::convention::{OrErrno, OrMinusOne, OrNull};
use crate::support::decode;
use softverbs_abi::*;
use softverbs_device::AddressHandle;
use softverbs_model::grh::{self, Grh};
use softverbs_model::{AddressVector, Error, Port, Result};

pub(crate) fn to_c(address: &AddressVector) -> ibv_ah_attr {
    let route = address.global.unwrap_or_default();
    ibv_ah_attr {
        grh: ibv_global_route {
            dgid: ibv_gid {
                raw: route.destination.0,
            },
            flow_label: route.flow_label,
            sgid_index: route.source_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
        },
        dlid: address.lid,
        sl: address.service_level,
        src_path_bits: address.path_bits,
        static_rate: address.rate,
        is_global: address.global.is_some().into(),
        port_num: address.port,
    }
}

/// The address of a datagram's sender.
///
/// # Safety
/// The pointers are null or valid.
unsafe fn reply_address(
    context: *mut ibv_context,
    port: u8,
    wc: *const ibv_wc,
    header: *const ibv_grh,
) -> Result<AddressVector> {
    Port::check_number(port.into())?;
    // SAFETY: the caller guarantees that `wc` is null or valid.
    let wc = unsafe { argument(wc, "wc") }?;
    let mut global = None;
    if wc.wc_flags & IBV_WC_GRH != 0 {
        // SAFETY: the caller guarantees the GRH. It is read as bytes, since a receive buffer may have any
        // alignment.
        let bytes = unsafe { argument(header.cast::<[u8; grh::LEN]>(), "grh") }?;
        let header = Grh::decode(bytes).ok_or(Error::BadAddress(
            "the GRH is neither an IPv4 nor an IPv6 header",
        ))?;
        global = Some(
            find_context(context)?
                .context
                .device
                .adapter
                .port
                .reply_route(&header, !grh::is_infiniband(bytes))?,
        );
    }
    Ok(AddressVector {
        global,
        lid: wc.slid,
        service_level: wc.sl,
        path_bits: wc.dlid_path_bits,
        rate: 0,
        port,
    })
}

fn create(pd: *mut ibv_pd, address: AddressVector) -> Result<*mut ibv_ah> {
    let (found, context) = find_pd(pd)?;
    Ok(table::insert(
        context,
        AddressHandle::new(&found, address)?,
        |_, handle| ibv_ah {
            context,
            pd,
            handle,
        },
    )
    .public())
}

exported!(
    fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> OrNull<*mut ibv_ah> {
        // SAFETY: the program gave the structure.
        create(
            pd,
            decode::address_vector(unsafe { argument(attr, "attr") }?),
        )
    }

    fn ibv_init_ah_from_wc(
        context: *mut ibv_context,
        port: u8,
        wc: *mut ibv_wc,
        header: *mut ibv_grh,
        attr: *mut ibv_ah_attr,
    ) -> OrMinusOne {
        // SAFETY: the program gave the structures.
        unsafe {
            store_result(
                attr,
                "ah_attr",
                to_c(&reply_address(context, port, wc, header)?),
            )
        }
    }

    fn ibv_create_ah_from_wc(
        pd: *mut ibv_pd,
        wc: *mut ibv_wc,
        header: *mut ibv_grh,
        port: u8,
    ) -> OrNull<*mut ibv_ah> {
        // SAFETY: the program gave the structures.
        create(pd, unsafe {
            reply_address(find_pd(pd)?.1, port, wc, header)
        }?)
    }

    fn ibv_destroy_ah(ah: *mut ibv_ah) -> OrErrno {
        table::destroy::<AddressHandle>(ah)
    }
);
