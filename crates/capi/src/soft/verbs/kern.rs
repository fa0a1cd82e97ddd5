//! `ibv_copy_*_kern`: attributes to and from the kernel's forms of them.

use crate::soft::entry::exported;
use crate::support::convention::Void;
use softverbs_abi::*;
use softverbs_model::Result;

/// Builds a `$to` from the members of `$from` that have the same names, and from the values that are given.
macro_rules! copy {
    ($from:ident => $to:ident { $($same:ident)*; $($rest:tt)* }) => {
        $to { $($same: $from.$same as _,)* $($rest)* }
    };
}

macro_rules! copy_path {
    ($from:ident => $to:ident { $($rest:tt)* }) => {
        copy!($from => $to {
            dlid slid raw_traffic flow_label hop_limit traffic_class reversible numb_path pkey sl
            mtu_selector mtu rate_selector rate packet_life_time_selector packet_life_time
            preference;
            $($rest)*
        })
    };
}

fn address(from: &ib_uverbs_ah_attr) -> ibv_ah_attr {
    let route = &from.grh;
    copy!(from => ibv_ah_attr {
        dlid sl src_path_bits static_rate is_global port_num;
        grh: copy!(route => ibv_global_route {
            flow_label sgid_index hop_limit traffic_class;
            dgid: ibv_gid { raw: route.dgid }
        })
    })
}

/// Stores the conversion of `*from` at `to`, unless either is null.
///
/// # Safety
/// Each pointer is null or valid.
unsafe fn convert<F, T>(
    to: *mut T,
    from: *const F,
    conversion: impl FnOnce(&F) -> T,
) -> Result<()> {
    // SAFETY: the caller vouches for it.
    if let Some(from) = unsafe { from.as_ref() }
        && !to.is_null()
    {
        // SAFETY: the caller vouches for it, and it is not null.
        unsafe { to.write(conversion(from)) };
    }
    Ok(())
}

exported!(
    fn ibv_copy_ah_attr_from_kern(to: *mut ibv_ah_attr, from: *const ib_uverbs_ah_attr) -> Void {
        // SAFETY: the program passes valid pointers, or null.
        unsafe { convert(to, from, address) }
    }

    fn ibv_copy_qp_attr_from_kern(to: *mut ibv_qp_attr, from: *const ib_uverbs_qp_attr) -> Void {
        // The state is left as it is. So is `rate_limit`, which an older program's structure lacks.
        macro_rules! assign {
            ($from:ident: $($same:ident)*) => { $((*to).$same = $from.$same;)* };
        }
        // SAFETY: the program passes valid pointers, or null.
        unsafe {
            if let Some(from) = from.as_ref()
                && !to.is_null()
            {
                assign! { from:
                    cur_qp_state path_mtu path_mig_state qkey rq_psn sq_psn dest_qp_num
                    qp_access_flags pkey_index alt_pkey_index en_sqd_async_notify sq_draining
                    max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num timeout retry_cnt
                    rnr_retry alt_port_num alt_timeout
                }
                (*to).cap = copy!(from => ibv_qp_cap {
                    max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data;
                });
                (*to).ah_attr = address(&from.ah_attr);
                (*to).alt_ah_attr = address(&from.alt_ah_attr);
            }
        }
        Ok(())
    }

    fn ibv_copy_path_rec_from_kern(
        to: *mut ibv_sa_path_rec,
        from: *const ib_user_path_rec,
    ) -> Void {
        let path = |from: &ib_user_path_rec| {
            let [dgid, sgid] = [from.dgid, from.sgid].map(|raw| ibv_gid { raw });
            copy_path!(from => ibv_sa_path_rec { dgid, sgid })
        };
        // SAFETY: the program passes valid pointers, or null.
        unsafe { convert(to, from, path) }
    }

    fn ibv_copy_path_rec_to_kern(to: *mut ib_user_path_rec, from: *const ibv_sa_path_rec) -> Void {
        let path = |from: &ibv_sa_path_rec| copy_path!(from => ib_user_path_rec { dgid: from.dgid.raw, sgid: from.sgid.raw });
        // SAFETY: the program passes valid pointers, or null.
        unsafe { convert(to, from, path) }
    }
);
