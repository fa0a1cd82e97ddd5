//! An unconnected UDP socket that sends and receives batches of datagrams, with GSO and GRO. See
//! udp(7).

use std::mem::{offset_of, size_of};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use libc::c_int;
use rustix::io::{Errno, Result};
use rustix::net::addr::{SocketAddrArg, SocketAddrStorage};
use rustix::net::{AddressFamily, SocketAddrAny, SocketFlags, SocketType, sockopt};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Receive, Transmit};
use crate::credentials::Credentials;
use crate::{Fd, last_errno};
use softverbs_roce::IpUdpHeader;

/// The buffer size that is requested in each direction. The kernel grants at most `net.core.rmem_max`
/// and `wmem_max`.
pub(super) const BUFFER_LEN: usize = 8 << 20;
/// How long a send blocks on a full buffer. Blocking slows a sender down to the interface's rate.
const SEND_TIMEOUT: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Socket {
    fd: Fd,
    local: SocketAddr,
    /// Whether the kernel and the interface take `UDP_SEGMENT`.
    segments: AtomicBool,
    /// Whether the kernel queues ICMP errors for this socket.
    gets_errors: bool,
}

/// A buffer for the longest batch that one call can receive.
#[derive(Debug)]
pub struct ReceiveBuffer(pub(super) Box<[u8]>);

impl Default for ReceiveBuffer {
    fn default() -> Self {
        Self(vec![0; 1 << 16].into())
    }
}

/// Datagrams from one source, all of the same length but the last.
#[derive(Clone, Copy, Debug)]
pub struct DatagramBatch<'a> {
    pub envelope: IpUdpHeader,
    pub bytes: &'a [u8],
    pub segment_len: usize,
    /// The process that sent them, if they came on a Unix socket.
    pub local_sender: Option<Credentials>,
}

impl<'a> DatagramBatch<'a> {
    /// Each datagram, with the IPv4 identification that it most likely had. The ICRC covers that field,
    /// but a UDP socket does not report it.
    pub fn datagrams(self) -> impl Iterator<Item = (IpUdpHeader, &'a [u8])> {
        let segments = self.bytes.chunks(self.segment_len.max(1));
        let empty = self.bytes.is_empty().then_some(self.bytes);
        (0..)
            .zip(segments.chain(empty))
            .map(move |(identification, datagram)| {
                let envelope = IpUdpHeader {
                    identification,
                    ..self.envelope
                };
                (envelope, datagram)
            })
    }
}

/// A `cmsghdr` with a value of up to eight bytes, which is all that we send or ask for.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes, KnownLayout)]
#[repr(C)]
struct ControlMessage {
    len: usize,
    level: c_int,
    kind: c_int,
    value: [u8; 8],
}

const _: () = assert!(offset_of!(ControlMessage, value) == size_of::<libc::cmsghdr>());

impl ControlMessage {
    fn new(level: c_int, kind: c_int, value: &[u8]) -> Self {
        let mut control = Self {
            len: offset_of!(Self, value) + value.len(),
            level,
            kind,
            value: [0; 8],
        };
        control.value[..value.len()].copy_from_slice(value);
        control
    }

    fn int(&self) -> c_int {
        c_int::read_from_prefix(&self.value).map_or(0, |(value, _)| value)
    }
}

impl Socket {
    /// Binds an address that this user's other processes may bind too.
    pub(super) fn unicast(local: SocketAddr) -> Result<Self> {
        let mut socket = Self::new(local)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        socket.bind()?;
        Ok(socket)
    }

    /// A socket that sends from a free port of `local`'s address, and receives no datagrams. It gets
    /// the ICMP errors for what it sends, which on a shared port could go to any member.
    pub fn for_sending(mut local: SocketAddr) -> Result<Self> {
        local.set_port(0);
        let mut socket = Self::new(local)?;
        let mut drop_all = libc::sock_filter {
            code: libc::BPF_RET as u16,
            jt: 0,
            jf: 0,
            k: 0,
        };
        let program = libc::sock_fprog {
            len: 1,
            filter: &raw mut drop_all,
        };
        // Where the filter is refused, incoming datagrams fill a buffer that nobody reads.
        let _ = socket.set(libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, &program);
        let (level, name) = match local {
            SocketAddr::V4(_) => (libc::SOL_IP, libc::IP_RECVERR),
            SocketAddr::V6(_) => (libc::SOL_IPV6, libc::IPV6_RECVERR),
        };
        socket.gets_errors = socket.set(level, name, &1).is_ok();
        socket.bind()?;
        Ok(socket)
    }

    /// Receives what is sent to a multicast group on an interface. Each such socket gets a copy.
    pub fn multicast(group: SocketAddr, interface: u32) -> Result<Self> {
        let mut socket = Self::new(group)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        socket.bind()?;
        match group.ip() {
            IpAddr::V4(ip) => {
                let any = &std::net::Ipv4Addr::UNSPECIFIED;
                sockopt::set_ip_add_membership_with_ifindex(&socket, &ip, any, interface as _)?;
            }
            IpAddr::V6(ip) => sockopt::set_ipv6_add_membership(&socket, &ip, interface)?,
        }
        Ok(socket)
    }

    fn new(local: SocketAddr) -> Result<Self> {
        let (family, required): (_, &[_]) = match local {
            // With "don't fragment" set, the kernel's IP identification is predictable, as the ICRC
            // needs.
            SocketAddr::V4(_) => (
                AddressFamily::INET,
                &[(libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)],
            ),
            // RoCE has its own CRC, and other implementations send no UDP checksum. `IP_FREEBIND`
            // allows an address that is still in duplicate address detection.
            SocketAddr::V6(_) => (
                AddressFamily::INET6,
                &[
                    (libc::SOL_IPV6, libc::IPV6_DONTFRAG, 1),
                    (libc::SOL_IPV6, libc::IPV6_AUTOFLOWLABEL, 0),
                    (libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1),
                    (libc::SOL_IP, libc::IP_FREEBIND, 1),
                ],
            ),
        };
        let open =
            || rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let socket = Self {
            fd: Fd::open(open)?,
            local,
            segments: AtomicBool::new(false),
            gets_errors: false,
        };
        for (level, name, value) in required {
            socket.set(*level, *name, value)?;
        }
        sockopt::set_socket_recv_buffer_size(&socket, BUFFER_LEN)?;
        sockopt::set_socket_send_buffer_size(&socket, BUFFER_LEN)?;
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(SEND_TIMEOUT))?;
        // Where these are refused, each call moves one datagram.
        let _ = socket.set(libc::SOL_UDP, libc::UDP_GRO, &1);
        let segments = socket.set(libc::SOL_UDP, libc::UDP_SEGMENT, &0).is_ok();
        socket.segments.store(segments, Relaxed);
        Ok(socket)
    }

    fn bind(&mut self) -> Result<()> {
        rustix::net::bind(&self.fd, &self.local)?;
        let bound = SocketAddr::try_from(rustix::net::getsockname(&self.fd)?)?;
        self.local.set_port(bound.port());
        Ok(())
    }

    pub(super) fn set<T>(&self, level: c_int, name: c_int, value: &T) -> Result<()> {
        crate::socket::set_option(&self.fd, level, name, value)
    }

    pub fn local(&self) -> SocketAddr {
        self.local
    }

    /// Makes the kernel report the traffic class, hop limit and flow label of each received batch.
    pub fn show_headers(&self) {
        let (level, names): (_, &[_]) = match self.local {
            SocketAddr::V4(_) => (libc::SOL_IP, &[libc::IP_RECVTOS, libc::IP_RECVTTL]),
            SocketAddr::V6(_) => (
                libc::SOL_IPV6,
                &[
                    libc::IPV6_RECVTCLASS,
                    libc::IPV6_RECVHOPLIMIT,
                    libc::IPV6_FLOWINFO,
                ],
            ),
        };
        // Where these are refused, a GRH has the usual values.
        names.iter().for_each(|name| _ = self.set(level, *name, &1));
    }

    /// The size of the receive buffer, in bytes of kernel memory.
    pub fn room(&self) -> Result<usize> {
        sockopt::socket_recv_buffer_size(self)
    }

    /// Sends multicast through `interface`. Over IPv4 the source address already selects it.
    pub fn aim_multicast(&self, interface: u32) -> Result<()> {
        match self.local {
            SocketAddr::V4(_) => Ok(()),
            SocketAddr::V6(_) => sockopt::set_ipv6_multicast_if(self, interface),
        }
    }
}

impl Transmit for Socket {
    fn can_segment(&self) -> bool {
        self.segments.load(Relaxed)
    }

    fn stop_segmenting(&self) {
        self.segments.store(false, Relaxed);
    }

    fn send(&self, envelope: &IpUdpHeader, bytes: &[u8], segment_len: usize) -> Result<()> {
        let mut controls = arrayvec::ArrayVec::<ControlMessage, 4>::new();
        if bytes.len() > segment_len {
            let len = (segment_len as u16).to_ne_bytes();
            controls.push(ControlMessage::new(libc::SOL_UDP, libc::UDP_SEGMENT, &len));
        }
        if envelope.traffic_class != 0 {
            let class = c_int::from(envelope.traffic_class).to_ne_bytes();
            controls.push(match self.local {
                SocketAddr::V4(_) => ControlMessage::new(libc::SOL_IP, libc::IP_TOS, &class),
                SocketAddr::V6(_) => ControlMessage::new(libc::SOL_IPV6, libc::IPV6_TCLASS, &class),
            });
        }
        // For unicast the route's hop limit counts, as it does in the kernel's RoCE.
        if envelope.destination.ip().is_multicast() {
            let hops = c_int::from(envelope.hop_limit).to_ne_bytes();
            controls.push(match self.local {
                SocketAddr::V4(_) => ControlMessage::new(libc::SOL_IP, libc::IP_TTL, &hops),
                SocketAddr::V6(_) => {
                    ControlMessage::new(libc::SOL_IPV6, libc::IPV6_HOPLIMIT, &hops)
                }
            });
        }
        if envelope.flow_label != 0 {
            let label = envelope.flow_label.to_be_bytes();
            controls.push(ControlMessage::new(
                libc::SOL_IPV6,
                libc::IPV6_FLOWINFO,
                &label,
            ));
        }
        let destination = envelope.destination.as_any();
        let mut data = libc::iovec {
            iov_base: bytes.as_ptr().cast_mut().cast(),
            iov_len: bytes.len(),
        };
        let mut message = message(&mut data, &mut controls);
        message.msg_name = destination.as_ptr().cast_mut().cast();
        message.msg_namelen = destination.addr_len();
        // SAFETY: the message points at live buffers of the stated lengths, which are only read.
        let mut send = || unsafe { self.call(libc::SYS_sendmsg, &mut message, 0) };
        let sent = match send() {
            Err(errno @ (Errno::AGAIN | Errno::NOBUFS | Errno::PERM)) => Err(errno),
            // An ICMP error for an earlier datagram fails the next call, which then sends nothing.
            Err(_) if self.gets_errors => send(),
            other => other,
        };
        match sent {
            // Once any program has leased a flow label, the kernel wants a lease for each.
            Err(Errno::INVAL) if envelope.flow_label != 0 => {
                let unlabelled = IpUdpHeader {
                    flow_label: 0,
                    ..*envelope
                };
                self.send(&unlabelled, bytes, segment_len)
            }
            other => other.map(drop),
        }
    }
}

impl Receive for Socket {
    fn receive<'a>(&self, receive_buffer: &'a mut ReceiveBuffer) -> Option<DatagramBatch<'a>> {
        let (len, source, controls) = self.read(&mut receive_buffer.0, 0)?;
        let mut batch = DatagramBatch {
            envelope: IpUdpHeader::new(source?, self.local),
            bytes: &receive_buffer.0[..len],
            segment_len: len,
            local_sender: None,
        };
        // What the kernel did not fill in is zero, and matches nothing.
        for control in controls {
            match (control.level, control.kind) {
                (libc::SOL_UDP, libc::UDP_GRO) => batch.segment_len = control.int() as usize,
                (libc::SOL_IP, libc::IP_TOS) => batch.envelope.traffic_class = control.value[0],
                (libc::SOL_IPV6, libc::IPV6_TCLASS) => {
                    batch.envelope.traffic_class = control.int() as u8;
                }
                (libc::SOL_IP, libc::IP_TTL) | (libc::SOL_IPV6, libc::IPV6_HOPLIMIT) => {
                    batch.envelope.hop_limit = control.int() as u8;
                }
                (libc::SOL_IPV6, libc::IPV6_FLOWINFO) => {
                    batch.envelope.flow_label = u32::from_be(control.int() as u32) & 0xf_ffff;
                }
                _ => {}
            }
        }
        Some(batch)
    }
}

impl Socket {
    /// Reads the next ICMP "port unreachable" from the error queue. Returns the destination of the
    /// datagram that caused it, and as much of that as the error quotes. Other errors are dropped.
    pub fn bounced<'a>(&self, buffer: &'a mut [u8]) -> Option<(SocketAddr, &'a [u8])> {
        if !self.gets_errors {
            return None;
        }
        loop {
            let (len, destination, [error, ..]) = self.read(buffer, libc::MSG_ERRQUEUE)?;
            // The value is a `sock_extended_err`, which begins with the errno.
            if let Some(destination) = destination.filter(|_| error.int() == libc::ECONNREFUSED) {
                return Some((destination, &buffer[..len]));
            }
        }
    }

    /// Receives into `buffer` without waiting. Returns the length, the remote address and the control
    /// messages.
    fn read(
        &self,
        buffer: &mut [u8],
        flags: c_int,
    ) -> Option<(usize, Option<SocketAddr>, [ControlMessage; 4])> {
        let mut controls = [ControlMessage::default(); 4];
        let mut address = std::mem::MaybeUninit::<SocketAddrStorage>::uninit();
        let mut data = libc::iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        };
        let mut message = message(&mut data, &mut controls);
        message.msg_name = address.as_mut_ptr().cast();
        message.msg_namelen = size_of::<SocketAddrStorage>() as libc::socklen_t;
        // SAFETY: the message points at live buffers of the stated lengths. On success the kernel
        // has written an address of the length that it reports.
        let (len, address) = unsafe {
            let len = self.call(libc::SYS_recvmsg, &mut message, flags | libc::MSG_DONTWAIT);
            let (len, named) = (len.ok()?, message.msg_namelen);
            (len, (named > 0).then(|| SocketAddrAny::new(address, named)))
        };
        Some((len, address.and_then(|it| it.try_into().ok()), controls))
    }

    /// Calls `sendmsg` or `recvmsg` directly. rustix lacks our control messages, and libc's functions
    /// are cancellation points.
    ///
    /// # Safety
    /// `message` must be valid for that call.
    unsafe fn call(
        &self,
        number: libc::c_long,
        message: &mut libc::msghdr,
        flags: c_int,
    ) -> Result<usize> {
        loop {
            // SAFETY: the caller's promise.
            let result = self.fd.with_number(|fd| unsafe {
                libc::syscall(number, fd.as_raw_fd(), &raw mut *message, flags)
            });
            match usize::try_from(result).map_err(|_| last_errno()) {
                Err(Errno::INTR) => {}
                other => return other,
            }
        }
    }
}

fn message(data: &mut libc::iovec, controls: &mut [ControlMessage]) -> libc::msghdr {
    // SAFETY: zeros are a valid, empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = data;
    message.msg_iovlen = 1;
    message.msg_controllen = size_of_val(controls) as _;
    message.msg_control = controls.as_mut_ptr().cast();
    message
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
