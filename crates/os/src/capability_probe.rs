//! Probes of what the kernel allows, for `softverbs doctor`. Each uses only a child of this process, or
//! its own sockets on loopback.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Pid, WaitOptions, waitpid};

/// How long a probe waits for a datagram on loopback before it concludes that a filter has dropped it.
const RECEIVE_TIMEOUT: Duration = Duration::from_secs(2);
const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// The exit code of a child whose probe failed without an errno.
const NO_ERRNO: i32 = 255;

/// Has a child write a word of this process. Yama lets a process access its descendants but not its
/// parent, so this direction is restricted as it is between peers.
fn written_by_child(write: impl FnOnce(u64, &[u8; 8]) -> io::Result<()>) -> io::Result<()> {
    let (word, bytes) = (AtomicU64::new(0), *b"a stamp.");
    let address = word.as_ptr().expose_provenance() as u64;
    // SAFETY: the child makes only system calls, and ends with `_exit`. `SIGCHLD` gets its default
    // action, because an ignored one would leave no status to wait for.
    let child = unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::fork() {
            -1 => return Err(io::Error::last_os_error()),
            0 => libc::_exit(match write(address, &bytes) {
                Ok(()) => 0,
                Err(error) => error.raw_os_error().unwrap_or(NO_ERRNO),
            }),
            child => child,
        }
    };
    let ended = rustix::io::retry_on_intr(|| waitpid(Pid::from_raw(child), WaitOptions::empty()))?;
    match ended.and_then(|(_, status)| status.exit_status()) {
        None => Err(io::Error::new(
            ErrorKind::Interrupted,
            "the call kills its process",
        )),
        Some(0) if word.load(Relaxed) == u64::from_ne_bytes(bytes) => Ok(()),
        Some(0 | NO_ERRNO) => Err(io::Error::other("the bytes did not arrive")),
        Some(errno) => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Probes `process_vm_writev`. If a seccomp filter kills the caller, the error is
/// [`ErrorKind::Interrupted`].
pub fn copy_by_pid() -> io::Result<()> {
    let parent = std::process::id() as libc::pid_t;
    written_by_child(|address, bytes| {
        let vector = |iov_base| libc::iovec {
            iov_base,
            iov_len: bytes.len(),
        };
        let (from, to) = (
            vector(bytes.as_ptr().cast_mut().cast()),
            vector(address as _),
        );
        // SAFETY: the kernel reads our bytes, and writes an atomic word of the parent.
        match unsafe { libc::process_vm_writev(parent, &from, 1, &to, 1, 0) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    })
}

/// Probes a write through a `/proc/self/mem` descriptor that another process has opened.
pub fn copy_by_file() -> io::Result<()> {
    let file = File::options().write(true).open("/proc/thread-self/mem")?;
    written_by_child(|address, bytes| file.write_all_at(bytes, address))
}

fn set<T>(socket: &UdpSocket, level: c_int, name: c_int, value: &T) -> io::Result<()> {
    Ok(crate::socket::set_option(socket, level, name, value)?)
}

/// Receives the next datagram or GRO batch, and returns its length.
fn receive(socket: &UdpSocket) -> io::Result<usize> {
    socket.set_read_timeout(Some(RECEIVE_TIMEOUT))?;
    (socket.recv(&mut [0; 4096])).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => io::Error::other("a datagram was lost"),
        _ => error,
    })
}

/// Sends `len` bytes from a new socket on `ip` to itself, and returns the length of the first read.
fn echo(
    ip: IpAddr,
    len: usize,
    prepare: impl FnOnce(&UdpSocket) -> io::Result<()>,
) -> io::Result<usize> {
    let socket = UdpSocket::bind((ip, 0))?;
    prepare(&socket)?;
    socket.send_to(&vec![0; len], socket.local_addr()?)?;
    receive(&socket)
}

fn expect(is_so: bool) -> io::Result<()> {
    (is_so.then_some(())).ok_or_else(|| io::Error::other("the option has no effect"))
}

/// Probes UDP on `loopback`, which is the IPv4 or the IPv6 loopback address.
pub fn udp(loopback: IpAddr) -> io::Result<()> {
    echo(loopback, 1, |_| Ok(())).map(drop)
}

/// Probes `UDP_SEGMENT` and `UDP_GRO`: one call sends three datagrams, and one call receives them.
pub fn udp_batches() -> io::Result<()> {
    let segment = |socket: &UdpSocket| set(socket, libc::SOL_UDP, libc::UDP_SEGMENT, &100);
    expect(echo(LOOPBACK, 300, segment)? == 100)?;
    let both =
        |socket: &_| segment(socket).and_then(|()| set(socket, libc::SOL_UDP, libc::UDP_GRO, &1));
    expect(echo(LOOPBACK, 300, both)? == 300)
}

/// Probes `SO_ATTACH_REUSEPORT_CBPF`: two sockets share a port, and a BPF program selects each in turn.
pub fn udp_steering() -> io::Result<()> {
    // Binding without `SO_REUSEPORT` finds a port that no other socket has.
    let first = UdpSocket::bind((LOOPBACK, 0))?;
    let address = first.local_addr()?;
    drop(first);
    let join = |address: SocketAddr| -> io::Result<UdpSocket> {
        let (family, kind) = (AddressFamily::INET, SocketType::DGRAM);
        let socket: OwnedFd = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseport(&socket, true)?;
        rustix::net::bind(&socket, &address)?;
        Ok(socket.into())
    };
    let sockets = [join(address)?, join(address)?];
    for (k, socket) in (0..).zip(&sockets) {
        let mut pick = libc::sock_filter {
            code: libc::BPF_RET as u16,
            jt: 0,
            jf: 0,
            k,
        };
        let program = libc::sock_fprog {
            len: 1,
            filter: &raw mut pick,
        };
        set(
            socket,
            libc::SOL_SOCKET,
            libc::SO_ATTACH_REUSEPORT_CBPF,
            &program,
        )?;
        sockets[0].send_to(&[0], address)?;
        receive(socket)?;
    }
    Ok(())
}

/// The size of the receive buffer that a socket gets when it asks for `wanted` bytes.
pub fn udp_buffer(wanted: usize) -> io::Result<usize> {
    let socket = UdpSocket::bind((LOOPBACK, 0))?;
    sockopt::set_socket_recv_buffer_size(&socket, wanted)?;
    // The kernel reports twice what it has granted, to cover its bookkeeping.
    Ok(sockopt::socket_recv_buffer_size(&socket)? / 2)
}
