//! The two hosts of a `softverbs cluster`.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::namespace::Namespaces;

pub const INTERFACE: &str = "eth0";
pub const SERVER: &str = "192.0.2.1";

/// Returns the namespaces of the server and of the client. Programs enter those directly, so that the
/// baselines run without softverbs' libraries.
pub fn start(softverbs: &Path) -> [Namespaces; 2] {
    let mut command = Command::new(softverbs);
    command.stdin(Stdio::null());
    Namespaces::with_root().with_cluster(command)
}
