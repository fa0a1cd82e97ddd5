//! Joining and leaving multicast groups.

use std::ffi::c_void;
use std::net::IpAddr;

use super::object::{CmaId, CmaMulticast};
use super::synchronous::complete_without_waiting;
use super::{sockaddr, verbs};
use crate::address;
use crate::entry::{OrMinusOne, exported};
use softverbs_abi::*;
use softverbs_device::cm::Target;
use softverbs_model::{Error, Result};

fn join(id: &CmaId, group: IpAddr, receives: bool, context: *mut c_void) -> Result<()> {
    complete_without_waiting(id, |inner| {
        // Held throughout, so that whoever takes the event finds the membership.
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

/// Attaches the id's QP to a group that it has joined. Gives the join's context and the outcome,
/// unless the group has been left again.
pub(crate) fn attach(
    id: &CmaId,
    group: IpAddr,
    target: &Target,
) -> Option<(*mut c_void, Result<()>)> {
    let mut state = id.state();
    let mut memberships = state.memberships.iter_mut();
    let membership =
        memberships.find(|joined| joined.group == group && joined.attached.is_none())?;
    let (qp, ah_attr) = (id.qp().get(), address::to_c(&target.address));
    if qp.is_null() || !membership.receives {
        return Some((membership.context, Ok(())));
    }
    // SAFETY: an id's QP is live.
    let outcome =
        verbs::check_errno(unsafe { verbs::ibv_attach_mcast(qp, &ah_attr.grh.dgid, ah_attr.dlid) });
    membership.attached = outcome.is_ok().then_some((ah_attr.grh.dgid, ah_attr.dlid));
    Some((membership.context, outcome))
}

exported!(
    fn rdma_join_multicast(
        id: *mut rdma_cm_id,
        addr: *mut libc::sockaddr,
        context: *mut c_void,
    ) -> OrMinusOne {
        // SAFETY: the arguments are the program's, as the manual describes them.
        let (id, group) = unsafe { (CmaId::from_c(id)?, sockaddr::read(addr)?) };
        join(id, group.ip(), true, context)
    }

    fn rdma_join_multicast_ex(
        id: *mut rdma_cm_id,
        attr: *mut rdma_cm_join_mc_attr_ex,
        context: *mut c_void,
    ) -> OrMinusOne {
        const BOTH: u32 = RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        // SAFETY: the arguments are the program's, as the manual describes them.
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
        // SAFETY: the arguments are the program's, as the manual describes them.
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
        verbs::check_errno(unsafe { verbs::ibv_detach_mcast(qp, &gid, lid) })
    }
);
