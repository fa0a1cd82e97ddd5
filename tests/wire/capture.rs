//! What Wireshark makes of `--pcap`.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use crate::common::{Host, Run};
use crate::{checked, command, converse, serve};

/// The values of a field in the packets that match, one line for each packet.
pub fn tshark(host: &Host, file: &Path, filter: &str, field: &str) -> Vec<String> {
    let mut tshark = host.command("tshark");
    tshark
        .arg("-r")
        .arg(file)
        .args(["-o", "ip.check_checksum:TRUE"]);
    // Payloads are arbitrary bytes, which these would take for their own protocols.
    for guess in [
        "rpcordma",
        "smb_direct",
        "iser",
        "nvme-rdma",
        "smc",
        "infiniband_sdp",
        "lnet",
        "fcoib",
    ] {
        tshark.args(["--disable-protocol", guess]);
    }
    let outcome = tshark
        .args(["-Y", filter, "-T", "fields", "-e", field])
        .succeeds();
    outcome.stdout.lines().map(String::from).collect()
}

/// Checks that all of a capture of `checked.c` is decoded, and that all its operations are there.
fn check(host: &Host, file: &Path) {
    let flawed = "_ws.malformed || _ws.expert.severity == error || !infiniband";
    assert_eq!(tshark(host, file, flawed, "_ws.col.Info"), [""; 0]);
    let opcodes = tshark(host, file, "infiniband", "infiniband.bth.opcode");
    let opcodes: BTreeSet<u8> = opcodes
        .iter()
        .map(|opcode| opcode.parse().unwrap())
        .collect();
    let expected = [0, 1, 3, 5, 6, 7, 8, 10, 12, 13, 14, 15, 16, 17, 18, 20, 100];
    assert_eq!(opcodes, expected.into());
    let numbered = tshark(host, file, "infiniband.aeth.msn > 1", "infiniband.aeth.msn");
    assert!(!numbered.is_empty(), "no response counts the messages");
    let requests = tshark(
        host,
        file,
        "infiniband.cm.req",
        "infiniband.cm.req.serviceid.dport",
    );
    assert_eq!(requests[0], "0x1b59");
}

fn transfer([here, there]: [&Host; 2], options: [&str; 2]) {
    let (program, address) = (checked(), here.address());
    let server = serve(
        here,
        options[0],
        &format!("{program} serve {address} 7001 1"),
    );
    command(
        there,
        options[1],
        &format!("{program} call {address} 7001 4"),
    )
    .succeeds();
    server.succeeds();
}

#[test]
fn traffic_between_hosts_is_decoded() {
    let [here, there] = Host::pair();
    transfer([&here, &there], ["--pcap all.pcap"; 2]);
    for host in [here, there] {
        check(&host, &host.home().join("all.pcap"));
    }
}

#[test]
fn traffic_through_shared_memory_is_decoded() {
    let host = Host::isolated();
    transfer([&host, &host], ["--pcap all.pcap"; 2]);
    let file = host.home().join("all.pcap");
    check(&host, &file);
    // The CM's messages too have the connection's addresses.
    let address = host.address();
    let elsewhere = format!("!(ip.src == {address} && ip.dst == {address})");
    assert_eq!(tshark(&host, &file, &elsewhere, "_ws.col.Info"), [""; 0]);
}

#[test]
fn each_process_can_have_its_own_file() {
    let host = Host::isolated();
    converse(
        [&host, &host],
        "--pcap %p.pcap",
        "ibv_ud_pingpong -g 0 -n 5 -s 100",
    );
    let files = fs::read_dir(host.home())
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let captures = files.filter(|file| file.extension().is_some_and(|it| it == "pcap"));
    let opcodes = captures.map(|file| tshark(&host, &file, "ipv6", "infiniband.bth.opcode"));
    assert_eq!(opcodes.collect::<Vec<_>>(), [["100"; 5]; 2]);
}

#[test]
fn another_kind_of_file_is_left_alone() {
    let host = Host::local();
    let notes = host.home().join("notes");
    fs::write(&notes, "mine").unwrap();
    fs::set_permissions(&notes, Permissions::from_mode(0o644)).unwrap();
    let outcome = command(&host, "--pcap notes", "ibv_devinfo").finish();
    assert!(
        !outcome.status.success() && outcome.stderr.contains("not one of our captures"),
        "{outcome}"
    );
    assert_eq!(mode(&notes), 0o644);
    assert_eq!(fs::read_to_string(notes).unwrap(), "mine");
}

fn mode(file: &Path) -> u32 {
    fs::metadata(file).unwrap().mode() & 0o777
}

#[test]
fn a_capture_is_private_whether_it_is_new_empty_or_appended_to() {
    let host = Host::local();
    fs::write(host.home().join("empty.pcap"), "").unwrap();
    for name in ["new.pcap", "empty.pcap", "new.pcap"] {
        let file = host.home().join(name);
        if file.exists() {
            fs::set_permissions(&file, Permissions::from_mode(0o666)).unwrap();
        }
        command(&host, &format!("--pcap {name}"), "ibv_devinfo").succeeds();
        assert_eq!(mode(&file), 0o600, "{name}");
    }
}

#[test]
#[ignore = "only root can give a file away"]
fn as_root_another_users_file_is_refused() {
    let host = Host::local();
    let file = host.home().join("theirs.pcap");
    fs::write(&file, "").unwrap();
    chown(&file, Some(65534), None).unwrap();
    let outcome = command(&host, "--pcap theirs.pcap", "ibv_devinfo").finish();
    assert!(
        !outcome.status.success() && outcome.stderr.contains("another user's"),
        "{outcome}"
    );
    assert_eq!(fs::read(file).unwrap(), []);
}

#[test]
fn a_capture_stops_at_the_limit_on_file_sizes_and_the_program_goes_on() {
    const LIMIT: u64 = 1 << 30;
    let host = Host::isolated();
    command(&host, "--pcap full.pcap", "ibv_devinfo").succeeds();
    let path = host.home().join("full.pcap");
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_len(LIMIT).unwrap();
    let line = format!("prlimit --fsize={LIMIT} ibv_rc_pingpong -g 0 -n 5");
    for outcome in converse([&host, &host], "--pcap full.pcap", &line) {
        assert!(
            outcome.stderr.contains("capture is incomplete"),
            "{outcome}"
        );
    }
    assert_eq!(file.metadata().unwrap().len(), LIMIT);
}
