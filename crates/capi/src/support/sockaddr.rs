//! Socket addresses, to and from C.

use std::net::{SocketAddr, SocketAddrV6};

use libc::{sockaddr, sockaddr_in, sockaddr_in6};

use softverbs_abi::{Zero, rdma_sockaddr};
use softverbs_model::{Error, Result};

/// Reads an address that a program gave.
///
/// # Safety
/// `address` is null, or points to a socket address of the family that it names.
pub unsafe fn read(address: *const sockaddr) -> Result<SocketAddr> {
    if address.is_null() {
        return Err(Error::Null("the address"));
    }
    // SAFETY: the family comes first, and says which type the caller has promised.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                Ok((v4.sin_addr.s_addr.to_ne_bytes(), u16::from_be(v4.sin_port)).into())
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
                Ok(SocketAddrV6::new(ip, port, v6.sin6_flowinfo, v6.sin6_scope_id).into())
            }
            // Libraries try this family to learn whether it works, so it is not worth a warning.
            libc::AF_IB => Err(Error::Expected(libc::EOPNOTSUPP)),
            _ => Err(Error::Invalid(
                "the address is neither AF_INET nor AF_INET6",
            )),
        }
    }
}

/// Like [`read`], but gives `None` for a null pointer or an address without a family.
///
/// # Safety
/// As for [`read`].
pub unsafe fn read_optional(address: *const sockaddr) -> Result<Option<SocketAddr>> {
    // SAFETY: `address` is tested for null, and is otherwise a socket address, which begins with its
    // family.
    unsafe {
        let is_given =
            !address.is_null() && address.cast::<libc::sa_family_t>().read_unaligned() != 0;
        is_given.then(|| read(address)).transpose()
    }
}

pub fn to_c(address: SocketAddr) -> rdma_sockaddr {
    let mut storage = rdma_sockaddr::ZERO;
    match address {
        SocketAddr::V4(v4) => {
            storage.sin = sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: v4.port().to_be(),
                sin_addr: libc::in_addr {
                    s_addr: u32::from_ne_bytes(v4.ip().octets()),
                },
                sin_zero: [0; 8],
            };
        }
        SocketAddr::V6(v6) => {
            storage.sin6 = sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: v6.port().to_be(),
                sin6_flowinfo: v6.flowinfo(),
                sin6_addr: libc::in6_addr {
                    s6_addr: v6.ip().octets(),
                },
                sin6_scope_id: v6.scope_id(),
            };
        }
    }
    storage
}

/// The port of a stored address, in network byte order. A blank one has port 0.
pub fn port(address: rdma_sockaddr) -> u16 {
    // SAFETY: all of the union's bytes are initialised, and both families have the port here.
    unsafe { address.sin.sin_port }
}
