//! A list of C work requests. Its vectors keep their room, so a post like the last allocates nothing.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::{Memory, Ticket};
use crate::api::sys::done;
use crate::api::{Error, ProtectionDomain, Result};
use softverbs_abi::{ibv_recv_wr, ibv_send_wr, ibv_sge};

pub trait Linked {
    /// The function that posts it to a QP.
    const POST: &str;

    /// Points it at its entries and its successor, and says how many entries it has.
    fn link(&mut self, list: *mut ibv_sge, next: *mut Self) -> usize;
}

macro_rules! linked {
    ($($type:ty: $post:literal),*) => {$(
        impl Linked for $type {
            const POST: &str = $post;

            #[inline]
            fn link(&mut self, list: *mut ibv_sge, next: *mut Self) -> usize {
                (self.sg_list, self.next) = (list, next);
                self.num_sge as usize
            }
        }
    )*};
}

linked!(ibv_send_wr: "ibv_post_send", ibv_recv_wr: "ibv_post_recv");

pub struct Chain<W> {
    pub requests: Vec<W>,
    /// Those of all the requests, in their order.
    pub entries: Vec<ibv_sge>,
}

// SAFETY: the pointers in the requests mean something only during a post.
unsafe impl<W> Send for Chain<W> {}
// SAFETY: as above.
unsafe impl<W> Sync for Chain<W> {}

impl<W: Linked> Chain<W> {
    pub fn new() -> Self {
        Self {
            requests: Vec::new(),
            entries: Vec::new(),
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.requests.clear();
        self.entries.clear();
    }

    /// Calls `post` with the list and a place for the request that is refused, and empties the
    /// chain. A failure says how many requests the device has taken.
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
        let mut list = self.entries.as_mut_ptr();
        for index in 1..=count {
            let next = if index < count {
                first.wrapping_add(index)
            } else {
                null_mut()
            };
            // SAFETY: the vector has so many.
            list = list.wrapping_add(unsafe { &mut *first.add(index - 1) }.link(list, next));
        }
        let mut refused = first;
        let posted = done(function, post(first, &mut refused));
        self.clear();
        // Soft-RoCE names none when it has queued them all, and then cannot ring its doorbell.
        let taken = || (refused.addr().wrapping_sub(first.addr()) / size_of::<W>()).min(count);
        posted.map_err(|error| (error, taken()))
    }
}

impl Chain<ibv_recv_wr> {
    /// Adds a receive into `memory`, behind the entry for a datagram's `header`.
    #[inline]
    pub fn add_receive(
        &mut self,
        ticket: Ticket,
        header: Option<ibv_sge>,
        memory: &Memory,
        (pd, segments): (&ProtectionDomain, u32),
    ) -> Result<()> {
        let before = self.entries.len();
        if let Some(header) = header {
            self.entries.push(header);
        }
        memory.scatter(pd, &mut self.entries, u64::MAX)?;
        let count = self.entries.len() - before;
        Error::check("segments", count - usize::from(header.is_some()), segments)?;
        self.requests.push(ibv_recv_wr {
            wr_id: ticket.to_c(),
            next: null_mut(),
            sg_list: null_mut(),
            num_sge: count as c_int,
        });
        Ok(())
    }
}
