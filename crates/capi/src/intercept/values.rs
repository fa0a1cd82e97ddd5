//! Arguments and results of C functions, as events show them.

use crate::support::convention::{
    OrEnoent, OrErrno, OrMinusOne, OrNegative, OrReregError, OrZero, ReturnConvention,
};
use softverbs_abi::*;
use softverbs_observe::events::{Handle, Value};

pub trait CValue: Copy {
    fn value(self) -> Value;
}

macro_rules! numbers {
    ($($variant:ident: $($type:ty),*;)*) => {$($(
        impl CValue for $type {
            #[inline]
            fn value(self) -> Value {
                Value::$variant(self as _)
            }
        }
    )*)*};
}

numbers! {
    Signed: i32, isize;
    Unsigned: u8, u16, u32, u64, usize;
}

impl CValue for () {
    fn value(self) -> Value {
        Value::Void
    }
}

/// A type that arguments point to.
pub trait Pointee {
    const IS_OBJECT: bool = false;
}

macro_rules! pointees {
    (objects: $($object:ty),*; others: $($other:ty),*;) => {
        $(impl Pointee for $object {
            const IS_OBJECT: bool = true;
        })*
        $(impl Pointee for $other {})*
    };
}

pointees! {
    objects: ibv_ah, ibv_comp_channel, ibv_context, ibv_cq, ibv_cq_ex, ibv_dm, ibv_mr, ibv_mw, ibv_pd,
        ibv_qp, ibv_qp_ex, ibv_srq, ibv_td, ibv_xrcd, rdma_cm_event, rdma_cm_id, rdma_event_channel;
    others: c_char, c_int, c_void, u16, u32, u64, libc::sockaddr, ibv_ah_attr, ibv_alloc_dm_attr,
        ibv_async_event, ibv_cq_init_attr_ex, ibv_data_buf, ibv_device, ibv_device_attr,
        ibv_device_attr_ex, ibv_ece, ibv_gid, ibv_gid_entry, ibv_grh, ibv_modify_cq_attr,
        ibv_mr_init_attr, ibv_mw_bind, ibv_mw_bind_info, ibv_parent_domain_init_attr,
        ibv_poll_cq_attr, ibv_port_attr, ibv_qp_attr, ibv_qp_init_attr, ibv_qp_init_attr_ex,
        ibv_qp_open_attr, ibv_qp_rate_limit_attr, ibv_query_device_ex_input, ibv_recv_wr, ibv_send_wr,
        ibv_sge, ibv_srq_attr, ibv_srq_init_attr, ibv_srq_init_attr_ex, ibv_td_init_attr, ibv_values_ex,
        ibv_wc, ibv_xrcd_init_attr, rdma_addrinfo, rdma_cm_join_mc_attr_ex, rdma_conn_param;
}

impl<T> Pointee for *mut T {}

impl<T: Pointee> CValue for *const T {
    #[inline]
    fn value(self) -> Value {
        match T::IS_OBJECT {
            true => Value::Object(Handle::of(self)),
            false => Value::Address(self.addr()),
        }
    }
}

impl<T: Pointee> CValue for *mut T {
    #[inline]
    fn value(self) -> Value {
        self.cast_const().value()
    }
}

/// Reads a result by its return convention.
pub trait Outcome: ReturnConvention<C: CValue> {
    /// The error number, if `result` is a failure. `errno` is what the call left in that variable.
    fn error(result: Self::C, errno: c_int) -> Option<c_int>;
}

/// Providers fail with an errno, with its negative, or with -1 and `errno` set.
fn error_number(result: c_int, errno: c_int) -> c_int {
    match result {
        -1 => errno,
        _ => result.saturating_abs(),
    }
}

impl Outcome for OrErrno {
    #[inline]
    fn error(result: c_int, errno: c_int) -> Option<c_int> {
        (result != 0).then(|| error_number(result, errno))
    }
}

impl Outcome for OrEnoent {
    #[inline]
    fn error(result: c_int, errno: c_int) -> Option<c_int> {
        OrErrno::error(result, errno).filter(|_| result != libc::ENOENT)
    }
}

impl Outcome for OrNegative<c_int> {
    #[inline]
    fn error(result: c_int, errno: c_int) -> Option<c_int> {
        (result < 0).then(|| error_number(result, errno))
    }
}

impl Outcome for OrNegative<isize> {
    fn error(result: isize, errno: c_int) -> Option<c_int> {
        (result < 0).then(|| error_number(result as c_int, errno))
    }
}

impl Outcome for OrMinusOne {
    fn error(result: c_int, errno: c_int) -> Option<c_int> {
        OrErrno::error(result, errno)
    }
}

impl Outcome for OrMinusOne<c_int> {
    fn error(result: c_int, errno: c_int) -> Option<c_int> {
        (result < 0).then_some(errno)
    }
}

impl<const CODE: c_int> Outcome for OrReregError<CODE> {
    fn error(result: c_int, errno: c_int) -> Option<c_int> {
        (result != 0).then_some(errno)
    }
}

impl<T: Zero + CValue> Outcome for OrZero<T> {
    #[inline]
    fn error(result: T, errno: c_int) -> Option<c_int> {
        let is_null = matches!(
            result.value(),
            Value::Address(0) | Value::Object(Handle::NULL)
        );
        is_null.then_some(errno)
    }
}
