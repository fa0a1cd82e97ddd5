//! Joining and leaving multicast groups.

use std::net::IpAddr;

use super::entry::cm_exported;
use super::objects::id::{CmaId, CmaMulticast};
use super::synchronous::complete_without_waiting;
use crate::soft::verbs;
use crate::support::convention::{OrMinusOne, check_errno};
use crate::support::sockaddr;
use softverbs_abi::*;
use softverbs_model::{Error, Result};

fn join(id: &CmaId, group: IpAddr, receives: bool, context: *mut c_void) -> Result<()> {
    complete_without_waiting(id, |inner| {
        // The lock is held throughout, so that the thread that takes the event finds the membership.
        let mut state = id.state();
        inner.join(group)?;
        state.memberships.push(CmaMulticast {
            group,
            context,
            receives,
            attached: None,
        });
        Ok(())
    })
}

cm_exported!(
    fn rdma_join_multicast(
        id: *mut rdma_cm_id,
        addr: *mut libc::sockaddr,
        context: *mut c_void,
    ) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and a socket address or null.
        let (id, group) = unsafe { (CmaId::from_c(id)?, sockaddr::read(addr)?) };
        join(id, group.ip(), true, context)
    }

    fn rdma_join_multicast_ex(
        id: *mut rdma_cm_id,
        attr: *mut rdma_cm_join_mc_attr_ex,
        context: *mut c_void,
    ) -> OrMinusOne {
        const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        // SAFETY: the program gives an id of ours, and attributes that are null or valid.
        let (id, attr) = unsafe {
            (
                CmaId::from_c(id)?,
                attr.as_ref().ok_or(Error::Null("mc_join_attr"))?,
            )
        };
        let receives = match (attr.comp_mask, attr.join_flags) {
            (BOTH, RDMA_MC_JOIN_FLAG_FULLMEMBER) => true,
            (BOTH, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) => false,
            (BOTH, value) => {
                return Err(Error::Unknown {
                    what: "join flag",
                    value,
                });
            }
            (..BOTH, _) => {
                return Err(Error::Invalid(
                    "comp_mask must name the address and the flags",
                ));
            }
            _ => {
                return Err(Error::Unsupported(
                    "a join attribute beyond the address and the flags",
                ));
            }
        };
        // SAFETY: the mask says that the address is given.
        join(
            id,
            unsafe { sockaddr::read(attr.addr) }?.ip(),
            receives,
            context,
        )
    }

    fn rdma_leave_multicast(id: *mut rdma_cm_id, addr: *mut libc::sockaddr) -> OrMinusOne {
        // SAFETY: the program gives an id of ours, and a socket address or null.
        let (id, group) = unsafe { (CmaId::from_c(id)?, sockaddr::read(addr)?.ip()) };
        let left = id
            .state()
            .memberships
            .extract_if(.., |joined| joined.group == group)
            .next();
        let left = left.ok_or(Error::Refused {
            errno: libc::EADDRNOTAVAIL,
            why: "the id has not joined that group",
        })?;
        id.id.leave(group)?;
        let qp = id.qp().get();
        let Some((gid, lid)) = left.attached.filter(|_| !qp.is_null()) else {
            return Ok(());
        };
        // SAFETY: an id's QP is live.
        check_errno(unsafe { (verbs::for_cm().ibv_detach_mcast)(qp, &gid, lid) })
    }
);
