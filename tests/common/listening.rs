//! Tells when a server is ready, without using up the one connection that it will accept.

use std::fs;
use std::path::PathBuf;

/// Whether the process holds a listening TCP socket.
pub fn listens_on_tcp(pid: u32) -> bool {
    const LISTEN: &str = "0A";
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"));
    let held: Vec<PathBuf> = (descriptors.into_iter().flatten().flatten())
        .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
        .collect();
    ["tcp", "tcp6"].iter().any(|table| {
        let sockets = fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        sockets.lines().any(|line| {
            let columns: Vec<&str> = line.split_whitespace().collect();
            matches!(columns[..], [_, _, _, LISTEN, _, _, _, _, _, inode, ..]
                if held.contains(&format!("socket:[{inode}]").into()))
        })
    })
}
