//! What programs see of the device outside the API: sysfs, `/dev/infiniband` and `rdma link`.

mod common;

use std::fs;
use std::process::Command;

use common::{Host, Run, compile, wait_until};
use rustix::process::Signal;

/// A shell under `softverbs run`, whose trees are kept in the host's home.
fn shell(host: &Host, script: &str) -> Command {
    let mut sh = host.run("sh");
    sh.args(["-ec", script]).env("TMPDIR", host.home());
    sh
}

/// What a command prints, which must succeed with nothing on stderr.
#[track_caller]
fn output(command: &mut Command) -> String {
    let outcome = command.succeeds();
    assert_eq!(outcome.stderr, "");
    outcome.stdout
}

fn trees(host: &Host) -> usize {
    let entries = fs::read_dir(host.home()).unwrap().flatten();
    let stores = entries.filter(|entry| entry.file_name().to_string_lossy().contains("sysfs"));
    stores
        .map(|store| fs::read_dir(store.path()).unwrap().count())
        .sum()
}

#[test]
fn libc_finds_the_device_however_the_program_was_built() {
    let fortified = ["-O2", "-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2"];
    for (name, flags) in [
        ("sysfs-libc", vec![]),
        ("sysfs-libc-fortified", fortified.to_vec()),
        (
            "sysfs-libc-64",
            [&fortified[..], &["-D_FILE_OFFSET_BITS=64"]].concat(),
        ),
    ] {
        let program = compile(name, &[&["tests/sysfs/libc.c"], &flags[..]].concat());
        let host = Host::local();
        output(host.run(program).env("TMPDIR", host.home()));
    }
}

#[test]
fn the_hooks_start_without_dlerror_and_leave_it_nothing_to_say() {
    let program = compile("sysfs-loader", &["tests/sysfs/loader.c", "-rdynamic"]);
    assert_eq!(
        output(&mut Host::local().run(program)),
        "0 calls, no error\n"
    );
}

#[test]
fn sysfs_says_what_the_verbs_say() {
    let (host, program) = (
        Host::local(),
        compile("sysfs-agrees", &["tests/sysfs/agrees.c"]),
    );
    let own = "0x25356/0x25356 2/32/100 Gb/sec (4X EDR)\n";
    for (options, expected) in [
        ("--devices=2", &*format!("softverbs0 {own}softverbs1 {own}")),
        (
            "--link-layer=infiniband --device-name=mlx5_9",
            &format!("mlx5_9 {own}"),
        ),
        (
            "--profile=mthca-memfree",
            "mthca0 0x2c9/0x15b3 2/1/10 Gb/sec (4X SDR)\n",
        ),
        (
            "--profile=mlx4",
            "mlx4_0 0x2c9/0x15b3 2/16/56 Gb/sec (4X FDR)\n",
        ),
        (
            "--profile=mlx5",
            "mlx5_0 0x2c9/0x15b3 2/32/100 Gb/sec (4X EDR)\n",
        ),
        (
            "--profile=rxe",
            "rxe0 0xffffff/0x0000 1/1/2.5 Gb/sec (1X SDR)\n",
        ),
    ] {
        let mut run = host.softverbs();
        run.arg("run").args(options.split(' ')).arg(&program);
        assert_eq!(output(run.env("TMPDIR", host.home())), expected);
    }
}

#[test]
fn shell_tools_browse_the_device() {
    let script = "
        ls /sys/class/infiniband
        ls -l /sys/class/infiniband/ /dev/infiniband >/dev/null
        test -c /dev/infiniband/uverbs0
        cat /sys/class/infiniband/*/ports/*/gids/1
        read -r layer </sys/class/infiniband/softverbs0/ports/1/link_layer; echo $layer
        cat $(readlink -f /sys/class/infiniband/softverbs0/device)/numa_node
        find /sys/class/infiniband/softverbs0/ -name state
        cd /sys/class/infiniband/softverbs0; ls device/net";
    assert_eq!(
        output(&mut shell(&Host::local(), script)),
        "softverbs0\n0000:0000:0000:0000:0000:ffff:7f00:0001\nEthernet\n-1\n\
         /sys/class/infiniband/softverbs0/ports/1/state\nlo\n"
    );
}

#[test]
fn processes_share_one_tree_made_when_first_needed() {
    let host = Host::local();
    output(&mut shell(&host, "ls /sys/class /dev"));
    assert_eq!(trees(&host), 0);

    let script = "cat /sys/class/infiniband/softverbs0/ports/1/state";
    let readers: Vec<_> = (0..8).map(|_| shell(&host, script).start()).collect();
    for reader in readers {
        assert_eq!(reader.succeeds().stdout, "4: ACTIVE\n");
    }
    assert_eq!(trees(&host), 1);

    let script = format!("rm -r softverbs-sysfs-*; {script}");
    assert_eq!(output(&mut shell(&host, &script)), "4: ACTIVE\n");
}

#[test]
fn an_unusable_temporary_directory_is_passed_over() {
    let host = Host::local();
    for unusable in ["/proc", "/dev/infiniband"] {
        let script = format!("TMPDIR={unusable} HOME=/proc ls /sys/class/infiniband");
        assert_eq!(output(&mut shell(&host, &script)), "softverbs0\n");
    }
}

#[test]
fn a_bad_setting_is_named() {
    let script = "SOFTVERBS_NETDEV=absent ls /sys/class/infiniband";
    let outcome = shell(&Host::local(), script).finish();
    assert!(
        !outcome.status.success() && outcome.stdout.is_empty(),
        "{outcome}"
    );
    assert!(
        outcome.stderr.contains("no network interface \"absent\""),
        "{outcome}"
    );
}

/// Words and packets sent, then received, as `cat` reads them from inside their directory.
fn counters(host: &Host) -> Vec<u64> {
    let script = "cd /sys/class/infiniband/softverbs0/ports/1/counters
        cat port_xmit_data port_xmit_packets port_rcv_data port_rcv_packets";
    output(&mut shell(host, script))
        .lines()
        .map(|line| line.parse().unwrap())
        .collect()
}

#[test]
fn counters_sum_the_traffic_of_a_fabric_however_its_processes_end() {
    let (host, other) = (Host::local(), Host::local());
    let program = compile("sysfs-traffic", &["tests/sysfs/traffic.c"]);
    let start = |host: &Host, ending| {
        host.run(&program)
            .arg(ending)
            .env("TMPDIR", host.home())
            .start()
    };
    // Each run writes 16 KiB to itself, in packets of 1 KiB.
    let runs = |count: u64| [4096, 16, 4096, 16].map(|each| each * count);
    assert_eq!(counters(&host), runs(0));

    for (ending, count) in [("close", 1), ("exit", 2), ("fork", 3), ("look", 4)] {
        start(&host, ending).succeeds();
        assert_eq!(counters(&host), runs(count), "{ending}");
    }

    let staying = start(&host, "stay");
    staying.wait_until_it_prints("done");
    wait_until("a live process is counted", || counters(&host) == runs(5));
    staying.signal(Signal::STOP);
    assert_eq!(counters(&host), runs(5));
    drop(staying);
    assert_eq!(counters(&host), runs(5));

    start(&other, "close").succeeds();
    assert_eq!((trees(&other), counters(&host)), (0, runs(5).to_vec()));
}

#[test]
fn each_device_counts_its_own_traffic() {
    let host = Host::local().with("SOFTVERBS_DEVICES", 2);
    let program = compile("sysfs-traffic", &["tests/sysfs/traffic.c"]);
    let script = "cat /sys/class/infiniband/*/ports/1/counters/port_xmit_packets";
    assert_eq!(output(&mut shell(&host, script)), "0\n0\n");
    output(host.run(program).arg("close").env("TMPDIR", host.home()));
    assert_eq!(output(&mut shell(&host, script)), "16\n0\n");
}

#[test]
fn rdma_lists_several_devices() {
    let host = Host::local().with("SOFTVERBS_DEVICES", 2);
    let rdma = |arguments| output(&mut shell(&host, &format!("rdma {arguments}")));
    let [first, second] = ["link show softverbs0", "link show softverbs1/1"].map(rdma);
    assert!(
        second.starts_with("link softverbs1/1 state ACTIVE "),
        "{second}"
    );
    assert_eq!(rdma("link"), first + &second);
    let devices: serde_json::Value = serde_json::from_str(&rdma("-j dev")).unwrap();
    assert_eq!(devices[1]["ifindex"], 1);
    assert_ne!(devices[0]["node_guid"], devices[1]["node_guid"]);
}

#[test]
fn rdma_link_lists_the_device() {
    let host = Host::local();
    let rdma = |arguments| output(&mut shell(&host, &format!("rdma {arguments}")));
    let line = "link softverbs0/1 state ACTIVE physical_state LINK_UP netdev lo \n";
    assert_eq!([rdma("link"), rdma("link show softverbs0/1")], [line, line]);
    let json = r#"[{"ifindex":0,"ifname":"softverbs0","port":1,"state":"ACTIVE","physical_state":"LINK_UP","netdev":"lo","netdev_index":1}]"#;
    assert_eq!(rdma("link show -j").trim_end(), json);
    assert!(rdma("dev").starts_with("0: softverbs0: node_type ca "));
    assert!(
        !shell(&host, "rdma link show mlx5_0/1")
            .finish()
            .status
            .success()
    );

    let infiniband = output(shell(&host, "rdma link").env("SOFTVERBS_LINK_LAYER", "infiniband"));
    assert!(
        infiniband.contains(" lid 1 sm_lid 1 lmc 0 state ACTIVE "),
        "{infiniband}"
    );
}

#[test]
fn other_rdma_commands_go_to_the_next_on_the_path() {
    let script = r#"
        printf '#!/bin/sh\necho next "$@"' >rdma; chmod +x rdma
        PATH=${PATH%%:*}:$PWD:$PATH rdma resource show"#;
    assert_eq!(
        output(&mut shell(&Host::local(), script)),
        "next resource show\n"
    );
}

#[cfg(feature = "system-tests")]
mod in_a_namespace {
    use super::*;

    #[test]
    fn real_adapters_are_hidden() {
        let host = Host::isolated();
        let script = "mount -t tmpfs none /sys/class; mkdir -p /sys/class/infiniband/mlx5_0";
        host.command("sh").args(["-ec", script]).succeeds();
        let script = "ls /sys/class/infiniband; test ! -e /sys/class/infiniband/mlx5_0";
        assert_eq!(output(&mut shell(&host, script)), "softverbs0\n");
    }

    #[test]
    fn python_finds_the_interface_whatever_its_name() {
        let host = Host::isolated();
        host.ip("link set veth1 down");
        host.ip(r#"link set veth1 name a"b\c$d"#);
        let host = host.unprivileged();
        let script = r"
import json, os, pathlib, subprocess
[device] = pathlib.Path('/sys/class/infiniband').iterdir()
print(*os.listdir(device.resolve() / 'device/net'))
print((device / 'ports/1/gid_attrs/ndevs/0').read_text(), end='')
print(json.loads(subprocess.check_output(['rdma', 'link', 'show', '-j']))[0]['netdev'])";
        let mut python = host.run("/usr/bin/python3");
        python.args(["-c", script]).env("TMPDIR", host.home());
        let names = output(python.env("SOFTVERBS_NETDEV", r#"a"b\c$d"#));
        assert_eq!(names, "a\"b\\c$d\n".repeat(3));
    }
}
