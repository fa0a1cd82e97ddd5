//! The Rust API's `kv_cache` example. In the guest it uses the system's libraries, and so Soft-RoCE.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::common::{Host, Run, example_path};
use crate::guest::{self, Guest};

/// Gives both machines the file `value`, and the guest the program. Returns the file's bytes.
fn prepare(host: &Host, guest: &Guest) -> Vec<u8> {
    let value: Vec<u8> = (0..300_001).map(|at| (at % 251) as u8).collect();
    for home in [host.home(), guest.home()] {
        fs::write(home.join("value"), &value).unwrap();
    }
    let program = guest.home().join("kv_cache");
    if !program.exists() {
        fs::copy(example_path("kv_cache"), program).unwrap();
    }
    value
}

fn ours(host: &Host, line: &str) -> Command {
    let mut command = host.run(example_path("kv_cache"));
    command.args(line.split(' '));
    command
}

pub fn serve(host: &Host, guest: &mut Guest) {
    let (value, at) = (prepare(host, guest), format!("{}:7471", host.address()));
    let server = ours(host, &format!("{at} serve")).start();
    server.wait_until_it_prints("listening");
    let line = format!("./kv_cache {at} put key value && ./kv_cache {at} get key fetched");
    // A client prints only if it has no adapter, or must connect again.
    assert_eq!(guest.start(&line, false).succeeds(), "");
    assert!(fs::read(guest.home().join("fetched")).unwrap() == value);
    server.signal(Signal::INT);
    assert!(server.succeeds().stdout.contains("stopped with 1 values"));
}

/// Our clients use the guest's server. Then a client in the guest does, with Soft-RoCE at both ends.
pub fn call(host: &Host, guest: &mut Guest) {
    let (value, at) = (prepare(host, guest), format!("{}:7471", guest::IPV4));
    let home = guest.home().to_owned();
    let line = format!(
        "./kv_cache {at} serve & until [ -e stored ]; do sleep 0.1; done; \
         ./kv_cache {at} get key local; kill -INT $!; wait $!"
    );
    let server = guest.start(&line, true);
    ours(host, &format!("{at} put key value")).succeeds();
    ours(host, &format!("{at} get key fetched")).succeeds();
    fs::write(home.join("stored"), "").unwrap();
    let output = server.succeeds();
    assert!(
        output.contains("on rxe0") && output.contains("stopped with 1 values"),
        "{output}"
    );
    for copy in [host.home().join("fetched"), home.join("local")] {
        assert!(fs::read(copy).unwrap() == value);
    }
}
