//! The tables of C functions: ours, linked in, or those of libraries that are opened at run time.
//!
//! The functions of the data path are not here. As in C, they come from the context.

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::OnceLock;

use crate::api::{Backend, Error, Result};
use softverbs_abi::*;
use softverbs_capi::linked;

/// A symbol that only softverbs' own `libibverbs` exports.
const MARKER_SYMBOL: &CStr = c"softverbs_fault_arm";
const LIBIBVERBS: &CStr = c"libibverbs.so.1";

/// A library that was opened with `dlopen`. It is never closed.
struct Library(NonNull<c_void>, &'static CStr);

impl Library {
    fn open(name: &'static CStr, flags: c_int) -> Result<Self> {
        // SAFETY: `name` is a C string. `dlerror` returns null or a C string, which is copied at
        // once.
        unsafe {
            match NonNull::new(libc::dlopen(name.as_ptr(), libc::RTLD_NOW | flags)) {
                Some(handle) => Ok(Self(handle, name)),
                None => Err(Error::NoDevice {
                    reason: match NonNull::new(libc::dlerror()) {
                        Some(why) => CStr::from_ptr(why.as_ptr()).to_string_lossy().into_owned(),
                        None => format!("{name:?} is not loaded"),
                    },
                }),
            }
        }
    }

    /// # Safety
    /// `F` must be a function pointer type with the signature of `name`.
    unsafe fn function<F>(&self, name: &'static CStr) -> Result<F> {
        // SAFETY: the handle is open, and `name` is a C string.
        let found = unsafe { libc::dlsym(self.0.as_ptr(), name.as_ptr()) };
        if found.is_null() {
            return Err(Error::Call {
                function: name.to_str().unwrap_or("dlsym"),
                errno: libc::ENOSYS,
                reason: format!("{:?} is too old to have it", self.1),
            });
        }
        // SAFETY: the caller guarantees that `F` is this function's pointer type.
        Ok(unsafe { std::mem::transmute_copy(&found) })
    }

    fn is_ours(&self) -> bool {
        // SAFETY: the pointer is only tested, so its signature does not matter.
        unsafe { self.function::<unsafe extern "C" fn()>(MARKER_SYMBOL) }.is_ok()
    }
}

macro_rules! symbol {
    ($name:ident) => {
        CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes())
            .expect("it has one NUL")
    };
}

macro_rules! tables {
    ($(struct $table:ident {$(
        $abi:literal fn $name:ident($($argument:ty),*) $(-> $result:ty)? $(| $otherwise:ident)?;
    )*})*) => {$(
        pub struct $table {
            #[allow(dead_code, reason = "that of the verbs is asked")]
            pub backend: Backend,
            $(pub $name: unsafe extern $abi fn($($argument),*) $(-> $result)?,)*
        }

        impl $table {
            pub const BUILT_IN: &Self = &Self {
                backend: Backend::BuiltIn,
                $($name: linked::$name,)*
            };

            fn load(name: &'static CStr) -> Result<Self> {
                let library = Library::open(name, 0)?;
                Ok(Self {
                    backend: if library.is_ours() { Backend::Preloaded } else { Backend::System },
                    // SAFETY: the signature is that of the C header.
                    $($name: unsafe {
                        library.function(symbol!($name))
                        $(.or_else(|_| library.function(symbol!($otherwise))))?
                    }?,)*
                })
            }
        }
    )*};
}

tables! {
    struct Verbs {
        "C" fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        "C" fn ibv_free_device_list(*mut *mut ibv_device);
        "C" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        "C" fn ibv_close_device(*mut ibv_context) -> c_int;
        "C" fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        "C" fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        "C" fn _ibv_query_gid_ex(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        "C-unwind" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        "C" fn ibv_ack_async_event(*mut ibv_async_event);
        "C" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        "C" fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        "C" fn softverbs_reg_fresh_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr | ibv_reg_mr;
        "C" fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
        "C" fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        "C" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        "C" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        "C" fn ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        "C" fn ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
        "C" fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        "C-unwind" fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        "C" fn ibv_ack_cq_events(*mut ibv_cq, u32);
        "C" fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        "C" fn ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, c_int) -> c_int;
        "C" fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        "C" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        "C" fn ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
        "C" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        "C" fn ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        "C" fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        "C" fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        "C" fn ibv_create_ah_from_wc(*mut ibv_pd, *mut ibv_wc, *mut ibv_grh, u8) -> *mut ibv_ah;
        "C" fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }

    struct Cm {
        "C" fn rdma_create_event_channel() -> *mut rdma_event_channel;
        "C" fn rdma_destroy_event_channel(*mut rdma_event_channel);
        "C-unwind" fn rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        "C" fn rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
        "C" fn rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, u32) -> c_int;
        "C" fn rdma_destroy_id(*mut rdma_cm_id) -> c_int;
        "C" fn rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        "C" fn rdma_bind_addr(*mut rdma_cm_id, *mut libc::sockaddr) -> c_int;
        "C" fn rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
        "C" fn rdma_resolve_addr(*mut rdma_cm_id, *mut libc::sockaddr, *mut libc::sockaddr, c_int) -> c_int;
        "C" fn rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
        "C" fn rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
        "C-unwind" fn rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        "C" fn rdma_establish(*mut rdma_cm_id) -> c_int;
        "C-unwind" fn rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        "C" fn rdma_reject(*mut rdma_cm_id, *const c_void, u8) -> c_int;
        "C-unwind" fn rdma_disconnect(*mut rdma_cm_id) -> c_int;
    }
}

type RegDmabufMr = unsafe extern "C" fn(*mut ibv_pd, u64, usize, u64, c_int, u32) -> *mut ibv_mr;

impl Verbs {
    /// Loads the system's `libibverbs`. Under `softverbs run`, that name leads to softverbs' own.
    pub fn system() -> Result<&'static Self> {
        static SYSTEM: OnceLock<Result<Verbs>> = OnceLock::new();
        let loaded = SYSTEM.get_or_init(|| Self::load(LIBIBVERBS));
        loaded.as_ref().map_err(Error::clone)
    }

    /// Whether the program runs under `softverbs run`. This loads no library.
    pub fn is_preloaded() -> bool {
        Library::open(LIBIBVERBS, libc::RTLD_NOLOAD).is_ok_and(|library| library.is_ours())
    }

    /// Looks up `ibv_reg_dmabuf_mr`. It is not in the table, because it came only with rdma-core 34.
    pub fn ibv_reg_dmabuf_mr(&self) -> Result<RegDmabufMr> {
        if self.backend == Backend::BuiltIn {
            return Err(Error::Call {
                function: "ibv_reg_dmabuf_mr",
                errno: libc::EOPNOTSUPP,
                reason: "the software device cannot register a dma-buf".into(),
            });
        }
        // SAFETY: the signature is that of the C header.
        unsafe { Library::open(LIBIBVERBS, 0)?.function(c"ibv_reg_dmabuf_mr") }
    }

    /// Returns the `librdmacm` functions that belong with these verbs.
    pub fn cm(&self) -> Result<&'static Cm> {
        static SYSTEM: OnceLock<Result<Cm>> = OnceLock::new();
        if self.backend == Backend::BuiltIn {
            return Ok(Cm::BUILT_IN);
        }
        let loaded = SYSTEM.get_or_init(|| Cm::load(c"librdmacm.so.1"));
        loaded.as_ref().map_err(Error::clone)
    }
}

/// Converts the result of `function`, which has just returned 0, an errno, or -1 with `errno` set.
#[inline(always)]
pub fn check_status(function: &'static str, result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(failure(function, result)),
    }
}

/// Converts the result of `function`, which has just returned an object, or null with `errno` set.
pub fn check_ptr<T>(function: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| failure(function, -1))
}

#[cold]
fn failure(function: &'static str, result: c_int) -> Error {
    let errno = match result {
        -1 => io::Error::last_os_error().raw_os_error().unwrap_or(0),
        _ => result.saturating_abs(),
    };
    let reason = linked::take_failure_reason(function).unwrap_or_else(|| {
        let hint = match (function, errno) {
            ("ibv_reg_mr" | "ibv_create_cq" | "ibv_create_qp", libc::ENOMEM) => {
                "; is the limit of locked memory (`ulimit -l`) too low?"
            }
            _ => "",
        };
        format!("{}{hint}", io::Error::from_raw_os_error(errno))
    });
    Error::Call {
        function,
        errno,
        reason,
    }
}
