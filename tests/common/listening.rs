//! Tells when a server is ready, without using up the one connection that it will accept.

use std::fs;
use std::path::PathBuf;

/// The targets of the process's file descriptors.
fn open_files(pid: u32) -> Vec<PathBuf> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd"));
    (descriptors.into_iter().flatten().flatten())
        .filter_map(|descriptor| fs::read_link(descriptor.path()).ok())
        .collect()
}

/// Whether the process has called `rdma_listen`. It then has an abstract socket name that ends in
/// `cm/SPACE/PORT/SCOPE/BLOCK`.
pub fn listens_on_cm(pid: u32) -> bool {
    let held = open_files(pid);
    let sockets = fs::read(format!("/proc/{pid}/net/unix")).unwrap_or_default();
    String::from_utf8_lossy(&sockets).lines().any(|line| {
        let columns: Vec<&str> = line.split_whitespace().collect();
        matches!(columns[..], [.., inode, name]
            if name.rsplit('/').nth(4) == Some("cm")
                && held.contains(&format!("socket:[{inode}]").into()))
    })
}

/// Whether the process holds a listening TCP socket.
pub fn listens_on_tcp(pid: u32) -> bool {
    const LISTEN: &str = "0A";
    let held = open_files(pid);
    ["tcp", "tcp6"].iter().any(|table| {
        let sockets = fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
        sockets.lines().any(|line| {
            let columns: Vec<&str> = line.split_whitespace().collect();
            matches!(columns[..], [_, _, _, LISTEN, _, _, _, _, _, inode, ..]
                if held.contains(&format!("socket:[{inode}]").into()))
        })
    })
}
