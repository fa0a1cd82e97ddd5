//! A linked list of C work requests (WRs). Its vectors keep their capacity, so posting allocates
//! nothing once they have grown.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::{Memory, WrId};
use crate::api::sys::check_status;
use crate::api::{Error, ProtectionDomain, Result};
use softverbs_abi::{ibv_recv_wr, ibv_send_wr, ibv_sge};

pub trait WorkRequest {
    /// The name of the function that posts this kind of WR to a QP.
    const POST: &str;

    /// Sets `sg_list` and `next`. Returns the number of SGEs.
    fn link(&mut self, list: *mut ibv_sge, next: *mut Self) -> usize;
}

macro_rules! work_requests {
    ($($type:ty: $post:literal),*) => {$(
        impl WorkRequest for $type {
            const POST: &str = $post;

            #[inline]
            fn link(&mut self, list: *mut ibv_sge, next: *mut Self) -> usize {
                (self.sg_list, self.next) = (list, next);
                self.num_sge as usize
            }
        }
    )*};
}

work_requests!(ibv_send_wr: "ibv_post_send", ibv_recv_wr: "ibv_post_recv");

pub struct WrList<W> {
    pub requests: Vec<W>,
    /// The SGEs of all the requests, in order.
    pub sges: Vec<ibv_sge>,
}

// SAFETY: the raw pointers in the WRs are dereferenced only during a post, which has `&mut self`.
unsafe impl<W> Send for WrList<W> {}
// SAFETY: as above.
unsafe impl<W> Sync for WrList<W> {}

impl<W: WorkRequest> WrList<W> {
    pub fn new() -> Self {
        Self {
            requests: Vec::new(),
            sges: Vec::new(),
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.requests.clear();
        self.sges.clear();
    }

    /// Links the WRs, calls `post` with the first WR and `bad_wr`, and clears the list. An error
    /// comes with the number of WRs that the device accepted.
    #[inline]
    pub fn post(
        &mut self,
        function: &'static str,
        post: impl FnOnce(*mut W, *mut *mut W) -> c_int,
    ) -> Result<(), (Error, usize)> {
        let (first, count) = (self.requests.as_mut_ptr(), self.requests.len());
        if count == 0 {
            self.clear();
            return Ok(());
        }
        let mut list = self.sges.as_mut_ptr();
        for index in 1..=count {
            let next = if index < count {
                first.wrapping_add(index)
            } else {
                null_mut()
            };
            // SAFETY: `index - 1` is below the length of `requests`.
            list = list.wrapping_add(unsafe { &mut *first.add(index - 1) }.link(list, next));
        }
        let mut refused = first;
        let posted = check_status(function, post(first, &mut refused));
        self.clear();
        // Soft-RoCE leaves `bad_wr` null if it has queued every WR and then fails to ring its
        // doorbell.
        let taken = || (refused.addr().wrapping_sub(first.addr()) / size_of::<W>()).min(count);
        posted.map_err(|error| (error, taken()))
    }
}

impl WrList<ibv_recv_wr> {
    /// Adds a receive into `memory`. For a datagram, `header` is the SGE for the GRH, and comes
    /// first.
    #[inline]
    pub fn add_receive(
        &mut self,
        wr_id: WrId,
        header: Option<ibv_sge>,
        memory: &Memory,
        (pd, segments): (&ProtectionDomain, u32),
    ) -> Result<()> {
        let before = self.sges.len();
        if let Some(header) = header {
            self.sges.push(header);
        }
        memory.scatter(pd, &mut self.sges, u64::MAX)?;
        let count = self.sges.len() - before;
        Error::check("segments", count - usize::from(header.is_some()), segments)?;
        self.requests.push(ibv_recv_wr {
            wr_id: wr_id.to_c(),
            next: null_mut(),
            sg_list: null_mut(),
            num_sge: count as c_int,
        });
        Ok(())
    }
}
