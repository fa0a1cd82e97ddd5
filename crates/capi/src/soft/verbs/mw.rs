//! Memory windows.

use crate::soft::entry::ops_functions;
use crate::soft::objects::memory::find_pd;
use crate::soft::objects::queues::QpObject;
use crate::soft::objects::table::{self, find};
use crate::support::arguments::argument;
use crate::support::convention::{OrErrno, OrNull};
use crate::support::decode;
use softverbs_abi::*;
use softverbs_device::{Payload, Window, WindowType};
use softverbs_model::{Destination, Error, Key, Result, SendFlags, SendRequest};

fn window_type(number: u32) -> Result<WindowType> {
    match number {
        IBV_MW_TYPE_1 => Ok(WindowType::One),
        IBV_MW_TYPE_2 => Ok(WindowType::Two),
        value => Err(Error::Unknown {
            what: "window type",
            value,
        }),
    }
}

ops_functions!(
    fn ibv_alloc_mw(pd: *mut ibv_pd, type_: u32) -> OrNull<*mut ibv_mw> {
        let window_type = window_type(type_)?;
        let (found, context) = find_pd(pd)?;
        let describe = |window: &Window, handle| ibv_mw {
            context,
            pd,
            rkey: window.key.0,
            handle,
            type_,
        };
        Ok(table::insert(context, Window::new(&found, window_type)?, describe).public())
    }

    fn ibv_bind_mw(qp: *mut ibv_qp, mw: *mut ibv_mw, attr: *mut ibv_mw_bind) -> OrErrno {
        // SAFETY: the program gave the structure, and the inline caller has read the window.
        let (attr, rkey) = unsafe {
            (
                argument(attr, "mw_bind")?,
                Key(argument(mw, "mw")?.rkey).next(),
            )
        };
        let request = SendRequest {
            id: attr.wr_id,
            // SAFETY: the program gave the window and the region.
            operation: unsafe { decode::bind(mw, IBV_MW_TYPE_1, rkey, &attr.bind_info) }?,
            flags: SendFlags::from_bits_truncate(attr.send_flags),
            destination: Destination::Connected,
        };
        find::<QpObject>(qp)?
            .regular()?
            .poster()
            .post(&request, Payload::Registered(&[]))?;
        // SAFETY: the program gave the window.
        unsafe { (*mw).rkey = rkey.0 };
        Ok(())
    }

    fn ibv_dealloc_mw(mw: *mut ibv_mw) -> OrErrno {
        table::destroy::<Window>(mw)
    }
);
