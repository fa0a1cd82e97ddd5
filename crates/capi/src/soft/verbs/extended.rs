//! Calls the extended verbs through a context's table, as the inline functions of `verbs.h` do.

use std::mem::offset_of;

use softverbs_abi::*;

macro_rules! extended_verbs {
    ($($name:ident($attr:ty) -> $object:ty;)*) => {$(
        /// # Safety
        /// `context` is an open context of our device, and `attr` is as the verb takes it.
        pub unsafe fn $name(context: *mut ibv_context, attr: *mut $attr) -> *mut $object {
            // SAFETY: our contexts are each the end of a whole `verbs_context`.
            unsafe {
                let whole = context.byte_sub(offset_of!(verbs_context, context)).cast::<verbs_context>();
                (*whole).$name.expect("our contexts have this verb")(context, attr)
            }
        }
    )*};
}

extended_verbs! {
    create_qp_ex(ibv_qp_init_attr_ex) -> ibv_qp;
    create_srq_ex(ibv_srq_init_attr_ex) -> ibv_srq;
    open_xrcd(ibv_xrcd_init_attr) -> ibv_xrcd;
}
