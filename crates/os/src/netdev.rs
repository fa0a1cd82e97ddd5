//! The network interfaces of this host, and the one that the device belongs to.

use std::ffi::CStr;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use super::{Doing, Fd, last_errno, read_file};
use softverbs_model::spelling::hint;
use softverbs_model::{Error, Interface, Result};

/// The interface called `name`. Without a name it is the interface of the default route, or else the
/// first one that is up and has an IPv4 address, or else loopback.
pub fn choose(name: Option<&str>) -> Result<Interface> {
    let all = interfaces()?;
    let chosen = match name {
        Some(name) => all.iter().find(|interface| interface.name == name),
        None => {
            let routes = read_file("/proc/thread-self/net/route").unwrap_or_default();
            best(&all, default_route(&String::from_utf8_lossy(&routes)))
        }
    };
    chosen.cloned().ok_or_else(|| {
        let names: Vec<_> = all
            .iter()
            .map(|interface| interface.name.as_str())
            .collect();
        let name = name.unwrap_or("lo");
        let hint = hint(name, names.iter().copied());
        Error::Setting(format!(
            "there is no network interface {name:?}; this host has {names:?}{}",
            hint.escape_debug()
        ))
    })
}

fn best<'a>(all: &'a [Interface], routed: Option<&str>) -> Option<&'a Interface> {
    let is_usable = |interface: &&Interface| {
        interface.is_up && !interface.is_loopback && interface.addresses.iter().any(IpAddr::is_ipv4)
    };
    all.iter()
        .find(|interface| Some(interface.name.as_str()) == routed)
        .or_else(|| all.iter().find(is_usable))
        .or_else(|| all.iter().find(|interface| interface.is_loopback))
}

/// The interface of the default route with the lowest metric, from the text of `/proc/net/route`.
fn default_route(table: &str) -> Option<&str> {
    let routes =
        table.lines().filter_map(
            |line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [name, "00000000", _, _, _, _, metric, "00000000", ..] if name != "*" => {
                    Some((metric.parse::<u32>().ok()?, name))
                }
                _ => None,
            },
        );
    routes
        .min_by_key(|(metric, _)| *metric)
        .map(|(_, name)| name)
}

/// The address from which the kernel would send to `destination`. Nothing is sent.
pub fn source_for(destination: SocketAddr) -> Result<IpAddr> {
    let family = if destination.is_ipv4() {
        AddressFamily::INET
    } else {
        AddressFamily::INET6
    };
    let open = || rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
    let source = Fd::open_low(open).and_then(|socket| {
        rustix::net::connect(&socket, &destination)?;
        SocketAddr::try_from(rustix::net::getsockname(&socket)?)
    });
    Ok(source.doing("find a route to the address")?.ip())
}

/// Whether a socket that is bound to the IPv6 wildcard excludes IPv4 by default. See `IPV6_V6ONLY` in
/// ipv6(7).
pub fn binds_ipv6_only() -> bool {
    read_file("/proc/sys/net/ipv6/bindv6only").is_ok_and(|text| text.starts_with(b"1"))
}

/// Every interface, in the kernel's order.
pub fn interfaces() -> Result<Vec<Interface>> {
    let mut list = std::ptr::null_mut();
    // SAFETY: `getifaddrs` stores a pointer in `list`, which is freed below.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(last_errno()).doing("list the network interfaces");
    }
    let mut all: Vec<Interface> = Vec::new();
    // SAFETY: the entries, their names and their addresses are valid until the list is freed.
    unsafe {
        for entry in std::iter::successors(list.as_ref(), |entry| entry.ifa_next.as_ref()) {
            let label = CStr::from_ptr(entry.ifa_name).to_string_lossy();
            // An address may have a label of its own, such as `eth0:1`.
            let name = label.split(':').next().unwrap_or_default();
            let known = all.iter().position(|interface| interface.name == name);
            let at = known.unwrap_or_else(|| {
                all.push(describe(name, entry.ifa_flags));
                all.len() - 1
            });
            add_address(&mut all[at], entry.ifa_addr);
        }
        libc::freeifaddrs(list);
    }
    Ok(all)
}

fn describe(name: &str, flags: u32) -> Interface {
    let is_loopback = flags & libc::IFF_LOOPBACK as u32 != 0;
    let socket = Fd::open_low(super::socket::datagram);
    let socket = socket.as_ref().ok();
    Interface {
        name: name.into(),
        index: socket
            .and_then(|socket| rustix::net::netdevice::name_to_index(socket, name).ok())
            .unwrap_or(0),
        mtu: socket.and_then(|socket| mtu(socket, name)).unwrap_or(1500),
        is_up: flags & libc::IFF_UP as u32 != 0,
        is_loopback,
        // In a new network namespace, loopback has no address until it is up. The shared-memory link
        // works regardless, so the device still gets a GID.
        addresses: if is_loopback {
            vec![Ipv4Addr::LOCALHOST.into()]
        } else {
            Vec::new()
        },
        mac: [0; 6],
    }
}

fn mtu(socket: &Fd, name: &str) -> Option<u32> {
    use std::os::fd::AsRawFd;
    // SAFETY: zeros are a valid request, the name keeps its final zero, and on success the kernel
    // has filled in the member that is read.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1]
            .iter_mut()
            .zip(name.bytes())
        {
            *to = from as libc::c_char;
        }
        let failed = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &mut request);
        (failed == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

/// # Safety
/// `address` is null, or a socket address of the family that it names.
unsafe fn add_address(interface: &mut Interface, address: *const libc::sockaddr) {
    // SAFETY: the caller's promise.
    let ip = unsafe {
        match address.as_ref().map(|address| i32::from(address.sa_family)) {
            Some(libc::AF_INET) => IpAddr::from(
                (*address.cast::<libc::sockaddr_in>())
                    .sin_addr
                    .s_addr
                    .to_ne_bytes(),
            ),
            Some(libc::AF_INET6) => {
                IpAddr::from((*address.cast::<libc::sockaddr_in6>()).sin6_addr.s6_addr)
            }
            Some(libc::AF_PACKET) => {
                interface
                    .mac
                    .copy_from_slice(&(&(*address.cast::<libc::sockaddr_ll>()).sll_addr)[..6]);
                return;
            }
            _ => return,
        }
    };
    if !interface.addresses.contains(&ip) {
        interface.addresses.push(ip);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_route_with_the_lowest_metric_wins() {
        let table = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU\n\
                     wlan0 00000000 0100000A 0003 0 0 600 00000000 0\n\
                     tun0 00000000 0100000A 0003 0 0 0 00000080 0\n\
                     eth0 00000000 0100000A 0003 0 0 100 00000000 0\n";
        assert_eq!(default_route(table), Some("eth0"));
    }

    #[test]
    fn without_a_route_an_ipv4_interface_comes_before_loopback() {
        let interface = |name: &str, ip: &str| Interface {
            name: name.into(),
            is_up: true,
            is_loopback: name == "lo",
            addresses: vec![ip.parse().unwrap()],
            ..Interface::default()
        };
        let all = [
            interface("lo", "127.0.0.1"),
            interface("six", "fd00::1"),
            interface("four", "10.0.0.1"),
        ];
        let name = |all, routed| best(all, routed).unwrap().name.clone();
        assert_eq!(
            [
                name(&all, Some("six")),
                name(&all, None),
                name(&all[..2], None)
            ],
            ["six", "four", "lo"]
        );
    }
}
