//! The pcap file. Each record is appended by one write, so that processes can share a file.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use softverbs_model::{AddressVector, Error, Result};
use softverbs_os::credentials::Credentials;
use softverbs_os::log::{self, Log};
use softverbs_os::{Fd, check_file_size, socket};
use softverbs_roce::packet::Packet;
use softverbs_roce::{IpUdpHeader, pcap};

use super::CmListener;
use crate::link::Links;

#[derive(Debug)]
pub struct Capture {
    file: Fd,
    /// Whether this host's other processes write to it too.
    is_shared: bool,
}

impl Capture {
    /// Creates the file, or goes on with a capture of ours. `%p` in its name is the process id.
    pub(super) fn open(pattern: &str) -> Result<Self> {
        let path = pattern.replace("%p", &std::process::id().to_string());
        let refuse = |why: &dyn std::fmt::Display| {
            Error::Setting(format!("cannot capture to {path:?}: {why}"))
        };
        let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
        // It holds the contents of messages, so it is for this user only.
        let file = Fd::open(|| rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR));
        let file = file.map_err(|errno| refuse(&errno))?;
        begin(&file).map_err(|why| refuse(&why))?;
        Ok(Self {
            file,
            is_shared: path == pattern,
        })
    }

    pub(super) fn record<'a>(
        &self,
        log: &Log,
        datagrams: impl Iterator<Item = (IpUdpHeader, &'a [u8])>,
    ) {
        let time = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let mut records = Vec::new();
        for (envelope, datagram) in datagrams {
            pcap::append_record(&mut records, time, &envelope, datagram);
        }
        if let Err(errno) = append(&self.file, &records) {
            log.warn(
                log::kind("capture"),
                format_args!("the capture is incomplete: {errno}"),
            );
        }
    }

    /// A sender on this host has put its packet in a shared file already, unless it is another user.
    pub(super) fn record_arrival(
        &self,
        links: &Links,
        local_sender: Option<Credentials>,
        envelope: IpUdpHeader,
        datagram: &[u8],
    ) {
        let addresses = &links.device.adapter.port.interface.addresses;
        let source = envelope.source.ip();
        let may_have_the_file = match local_sender {
            Some(sender) => sender.user == socket::user(),
            None => source == CmListener::LOOPBACK || addresses.contains(&source),
        };
        if !(self.is_shared && may_have_the_file) {
            self.record(links.device.log(), std::iter::once((envelope, datagram)));
        }
    }

    /// Records a packet that stands for traffic through shared memory.
    pub fn record_local(&self, links: &Links, envelope: &IpUdpHeader, packet: Packet<'_>) {
        let mut datagram = packet.to_vec();
        envelope.write_icrc(&mut datagram);
        self.record(
            links.device.log(),
            std::iter::once((*envelope, &datagram[..])),
        );
    }
}

/// Why a file cannot take a capture.
#[derive(Debug, thiserror::Error)]
enum Unfit {
    #[error("the file exists, and is not one of our captures")]
    OtherKind,
    #[error("the file is another user's, who could read the messages in it")]
    OtherUser,
    #[error(transparent)]
    Os(#[from] Errno),
}

/// Makes a new file or a capture of ours private, and writes its header unless it has one.
fn begin(file: &Fd) -> Result<(), Unfit> {
    let header = pcap::file_header();
    rustix::fs::flock(file, FlockOperation::LockExclusive)?;
    let status = rustix::fs::fstat(file)?;
    if status.st_size > 0 {
        let mut found = vec![0; header.len()];
        rustix::io::pread(file, &mut found, 0)?;
        if found != header {
            return Err(Unfit::OtherKind);
        }
    }
    // A pipe or a device keeps nothing, and its mode is not ours to change.
    if FileType::from_raw_mode(status.st_mode).is_file() {
        if status.st_uid != socket::user() {
            return Err(Unfit::OtherUser);
        }
        let mode = Mode::from_raw_mode(status.st_mode);
        if mode.intersects(Mode::RWXG | Mode::RWXO) {
            rustix::fs::fchmod(file, mode & Mode::RWXU)?;
        }
    }
    if status.st_size == 0 {
        append(file, &header)?;
    }
    Ok(rustix::fs::flock(file, FlockOperation::Unlock)?)
}

/// Leaves the bytes out if they would pass the limit on a file's size.
fn append(file: &Fd, mut bytes: &[u8]) -> Result<(), Errno> {
    if check_file_size(u64::MAX).is_err() {
        check_file_size(rustix::fs::fstat(file)?.st_size as u64 + bytes.len() as u64)?;
    }
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::retry_on_intr(|| rustix::io::write(file, bytes))?..];
    }
    Ok(())
}

impl Links {
    /// The headers that packets to `address` would have. Without a GID, they stay on loopback.
    pub(crate) fn local_envelope(&self, address: &AddressVector) -> IpUdpHeader {
        let ends = address.global.and_then(|route| {
            let source = self.device.adapter.port.gid(route.source_index.into())?;
            Some([source.ip(), route.destination.ip()])
        });
        let ends = ends.unwrap_or([IpAddr::from(Ipv4Addr::LOCALHOST); 2]);
        let [source, destination] = ends.map(|ip| self.socket_address(ip));
        let mut envelope = IpUdpHeader::new(source, destination);
        super::link::mark(&mut envelope, &address.global.unwrap_or_default());
        envelope
    }
}
