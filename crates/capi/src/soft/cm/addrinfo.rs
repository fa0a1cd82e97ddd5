//! Name resolution.

use std::ptr::{self, null_mut};

use libc::addrinfo;

use super::entry::cm_exported;
use super::objects::addrinfo::AddrInfo;
use super::objects::id::CmaId;
use super::synchronous::complete_without_waiting;
use crate::support::convention::{OrMinusOne, Void};
use softverbs_abi::*;
use softverbs_model::{Error, Result};

/// A result that we own, or the code with which `getaddrinfo` failed.
type Resolution = std::result::Result<AddrInfo, c_int>;

/// The hints to give libc's `getaddrinfo`.
fn libc_hints(hints: &rdma_addrinfo) -> addrinfo {
    let flag = |ours, theirs| {
        if hints.ai_flags & ours != 0 {
            theirs
        } else {
            0
        }
    };
    let ai_socktype = match (hints.ai_qp_type as u32, hints.ai_port_space as u32) {
        (IBV_QPT_UD, _) | (0, RDMA_PS_UDP | RDMA_PS_IPOIB) => libc::SOCK_DGRAM,
        _ => libc::SOCK_STREAM,
    };
    addrinfo {
        ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE) | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
        ai_family: if hints.ai_family == libc::AF_IB {
            libc::AF_UNSPEC
        } else {
            hints.ai_family
        },
        ai_socktype,
        ai_protocol: 0,
        ai_addrlen: 0,
        ai_addr: null_mut(),
        ai_canonname: null_mut(),
        ai_next: null_mut(),
    }
}

/// # Safety
/// The arguments are as `rdma_getaddrinfo` takes them.
unsafe fn resolve(
    node: *const c_char,
    service: *const c_char,
    hints: *const rdma_addrinfo,
) -> Result<Resolution> {
    if node.is_null() && service.is_null() && hints.is_null() {
        return Err(Error::Invalid("one of node, service and hints is needed"));
    }
    // SAFETY: the caller guarantees that `hints` is null or valid.
    let mut answer = unsafe { hints.as_ref() }.copied().unwrap_or_default();
    if answer.ai_flags & RAI_SA != 0 {
        return Err(Error::Unsupported("asking a subnet administrator (RAI_SA)"));
    }
    if answer.ai_flags & RAI_FAMILY != 0 && answer.ai_family == libc::AF_IB {
        return Err(Error::Unsupported("the address family AF_IB"));
    }
    if node.is_null() && service.is_null() {
        // SAFETY: the addresses are the caller's.
        return unsafe { AddrInfo::copy_of(&answer) }.map(Ok);
    }

    let (libc_hints, mut list) = (libc_hints(&answer), ptr::null_mut());
    // SAFETY: the strings are the caller's, and the other two are ours.
    let code = unsafe { libc::getaddrinfo(node, service, &libc_hints, &mut list) };
    if code != 0 {
        return Ok(Err(code));
    }
    // SAFETY: on success the list has a first entry.
    let found = unsafe { *list };
    let (qp_type, space) = match libc_hints.ai_socktype {
        libc::SOCK_DGRAM => (IBV_QPT_UD, RDMA_PS_UDP),
        _ => (IBV_QPT_RC, RDMA_PS_TCP),
    };
    let or = |given: c_int, usual: u32| if given == 0 { usual as c_int } else { given };
    answer.ai_qp_type = or(answer.ai_qp_type, qp_type);
    answer.ai_port_space = or(answer.ai_port_space, space);
    answer.ai_family = found.ai_family;
    answer.ai_flags &= RAI_PASSIVE;
    if answer.ai_flags == RAI_PASSIVE {
        (answer.ai_src_addr, answer.ai_src_len) = (found.ai_addr, found.ai_addrlen);
        answer.ai_dst_len = 0;
    } else {
        (answer.ai_dst_addr, answer.ai_dst_len) = (found.ai_addr, found.ai_addrlen);
    }
    // SAFETY: the addresses are the caller's or the list's, which is freed after they are copied.
    unsafe {
        let copied = AddrInfo::copy_of(&answer);
        libc::freeaddrinfo(list);
        copied.map(Ok)
    }
}

cm_exported!(
    /// If `getaddrinfo` fails, this returns its code.
    fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: *const rdma_addrinfo,
        res: *mut *mut rdma_addrinfo,
    ) -> OrMinusOne<c_int> {
        // SAFETY: the program gives C strings, hints and room for the result, any of which may be null.
        let (res, outcome) = unsafe { (res.as_mut(), resolve(node, service, hints)?) };
        let res = res.ok_or(Error::Null("res"))?;
        Ok(outcome
            .map(|info| *res = info.into_raw())
            .err()
            .unwrap_or(0))
    }

    fn rdma_freeaddrinfo(res: *mut rdma_addrinfo) -> Void {
        // SAFETY: the program gives up a list that it got from this library.
        drop(unsafe { AddrInfo::from_raw(res) });
        Ok(())
    }

    /// The name is resolved during the call, so a failure is returned, and only success causes an event.
    fn rdma_resolve_addrinfo(
        id: *mut rdma_cm_id,
        node: *const c_char,
        service: *const c_char,
        hints: *const rdma_addrinfo,
    ) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and C strings and hints that may be null.
        let (id, outcome) = unsafe { (CmaId::from_c(id)?, resolve(node, service, hints)?) };
        let resolved = outcome.map_err(|code| {
            Error::Expected(match code {
                libc::EAI_AGAIN => libc::EAGAIN,
                libc::EAI_MEMORY => libc::ENOMEM,
                _ => libc::EADDRNOTAVAIL,
            })
        })?;
        id.state().resolved = Some(resolved);
        complete_without_waiting(id, |id| id.post(RDMA_CM_EVENT_ADDRINFO_RESOLVED, 0, 0))
    }

    fn rdma_query_addrinfo(id: *mut rdma_cm_id, info: *mut *mut rdma_addrinfo) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and room for the result or null.
        let (id, info) = unsafe {
            (
                CmaId::from_c(id)?,
                info.as_mut().ok_or(Error::Null("info"))?,
            )
        };
        let resolved = id.state().resolved.take();
        *info = resolved.ok_or(Error::Expected(libc::ENOENT))?.into_raw();
        Ok(())
    }
);
