//! `softverbs profile`, and how a profile's file reaches programs.

use std::fs;

use crate::common::{Host, Outcome, Run};

const RXE: &str = include_str!("../data/devinfo/rxe.txt");
const MTHCA: &str = include_str!("../data/devinfo/mthca.txt");
const NAMED: &str = "version = 1\ndevice.name = 'theirs0'\n";

fn profile(host: &Host, arguments: &str) -> Outcome {
    let mut command = host.softverbs();
    command.arg("profile").args(arguments.split(' ')).finish()
}

/// All that a profile says, but for its description.
#[track_caller]
fn figures(host: &Host, name: &str) -> String {
    let shown = profile(host, &format!("show {name}"));
    assert!(shown.status.success(), "{shown}");
    shown.stdout.split_once("[device]").unwrap().1.into()
}

fn import(host: &Host, paste: impl AsRef<[u8]>, options: &str) -> Outcome {
    fs::write(host.home().join("paste"), paste).unwrap();
    profile(host, format!("import paste {options}").trim())
}

#[track_caller]
fn imported(host: &Host, paste: impl AsRef<[u8]>, options: &str) -> String {
    let outcome = import(host, paste, options);
    assert!(outcome.status.success(), "{outcome}");
    fs::write(host.home().join("imported.toml"), outcome.stdout).unwrap();
    figures(host, "imported.toml")
}

fn built_in(host: &Host) -> Vec<String> {
    let list = profile(host, "list").stdout;
    let names = list.lines().flat_map(|line| line.split(' ').next());
    names.map(String::from).collect()
}

#[test]
fn what_is_listed_can_be_shown_and_loaded_again() {
    let host = Host::local();
    assert_eq!(built_in(&host).len(), 7);
    for name in built_in(&host) {
        for show in ["show", "show --sources"] {
            let shown = profile(&host, &format!("{show} {name}")).stdout;
            fs::write(host.home().join("copy.toml"), shown).unwrap();
            assert_eq!(figures(&host, "copy.toml"), figures(&host, &name));
        }
    }
}

#[test]
fn the_built_in_profiles_agree_with_their_sources() {
    let host = Host::local();
    assert_eq!(imported(&host, RXE, ""), figures(&host, "rxe"));
    assert_eq!(imported(&host, MTHCA, ""), figures(&host, "mthca-memfree"));
}

#[test]
fn a_paste_is_read_however_it_was_copied() {
    let host = Host::local();
    let each_line = |before: &str| {
        RXE.lines()
            .map(|line| format!("{before}{line}\n"))
            .collect()
    };
    let short: String = RXE.split_inclusive('\n').take(9).collect();
    let pastes: [String; 8] = [
        RXE.replace('\n', "\r\n"),
        RXE.replace('\n', "\r"),
        RXE.replace('\t', "\u{a0} "),
        RXE.replace('\t', ""),
        format!("\u{feff}me@there:~$ ibv_devinfo -v\n```\n{RXE}```\nmax_qp: is that enough?\n"),
        format!("$ ibv_devinfo\n{short}$ ibv_devinfo -v\n{RXE}"),
        each_line(">> "),
        each_line("node-07: "),
    ];
    let expected = figures(&host, "rxe");
    for paste in pastes {
        assert_eq!(imported(&host, &paste, ""), expected, "{paste}");
    }
    let wide = format!("\u{feff}{RXE}");
    let wide: Vec<_> = wide.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(imported(&host, wide, ""), expected);
}

#[test]
fn of_several_devices_the_first_active_one_is_taken_unless_another_is_named() {
    let host = Host::local();
    let both = RXE.replace("PORT_ACTIVE (4)", "PORT_DOWN (1)") + MTHCA;
    assert!(imported(&host, &both, "").contains("\"mthca0\""));
    assert!(
        import(&host, &both, "")
            .stderr
            .contains("--device takes another")
    );
    assert!(imported(&host, &both, "--device rxe0").contains("\"rxe0\""));
    assert!(
        import(&host, &both, "--device rxe")
            .stderr
            .contains("did you mean rxe0?")
    );
}

#[test]
fn a_max_sge_that_does_not_fit_is_a_quirk_or_a_larger_entry() {
    let host = Host::local();
    let old_driver = MTHCA.replace("max_sge:                        27", "max_sge: 30");
    assert!(imported(&host, old_driver, "").contains("max_sge = 27 # the device reports 30"));
    let larger = RXE.replace("max_sge:\t\t\t32", "max_sge: 96");
    assert!(imported(&host, larger, "").contains("max_sge = 96 # the device reports 64"));
}

#[test]
fn a_bad_paste_is_given_its_line_and_its_cause() {
    let host = Host::local();
    let short: String = RXE.split_inclusive('\n').take(9).collect();
    let (cut, _) = RXE.split_once("gid_tbl_len").unwrap();
    for (paste, words) in [
        (NAMED.into(), "no line has \"hca_id:\""),
        (short, "with the -v"),
        (cut.into(), "line 1: \"rxe0\" has no gid_tbl_len"),
        (
            RXE.replace("1048560", "many"),
            "line 12: max_qp is \"many\": it must be a number",
        ),
        (
            RXE.replace("1048560", "0"),
            "line 12: max_qp is 0: it must be a whole number from 1",
        ),
        (
            RXE.replace("InfiniBand (0)", "iWARP (1)"),
            "line 2: \"rxe0\" is an iWARP adapter",
        ),
        (
            (RXE.replace("InfiniBand (0)", "unspecified (4)")).replace("0xffffff\n", "0x1d0f\n"),
            "line 1: \"rxe0\" is an AWS EFA adapter",
        ),
        (
            RXE.replace("InfiniBand (0)", "invalid transport (-1)"),
            "line 2: \"rxe0\" is an adapter with the transport \"invalid transport (-1)\"",
        ),
        (RXE.replace("rxe0", "../x"), "line 1: name is \"../x\""),
    ] {
        let outcome = import(&host, paste, "");
        assert!(outcome.stderr.contains(words), "{outcome}");
        assert_eq!((outcome.status.code(), &*outcome.stdout), (Some(2), ""));
    }
}

#[test]
fn a_child_in_another_directory_gets_the_file() {
    let host = Host::local();
    fs::write(host.home().join("theirs.toml"), NAMED).unwrap();
    let look = "cd /; ls /sys/class/infiniband";
    let mut by_flag = host.softverbs();
    by_flag.args(["run", "--profile", "theirs.toml", "sh", "-c", look]);
    let mut by_variable = host.run("env");
    by_variable.args(["SOFTVERBS_PROFILE=theirs.toml", "sh", "-c", look]);
    for mut command in [by_flag, by_variable] {
        assert_eq!(
            command.env("TMPDIR", host.home()).succeeds().stdout,
            "theirs0\n"
        );
    }
}

#[test]
fn a_bad_file_is_named_by_the_command_and_by_the_library() {
    let host = Host::local();
    fs::write(host.home().join("new.toml"), "\nversion = 2").unwrap();
    let mut by_flag = host.softverbs();
    by_flag.args(["run", "--profile", "new.toml", "true"]);
    let mut by_variable = host.run("env");
    by_variable.args(["SOFTVERBS_PROFILE=new.toml", "ls", "/sys/class/infiniband"]);
    for mut command in [by_flag, by_variable] {
        let outcome = command.finish();
        let cause = "new.toml\": line 2: version is 2: the file is for a newer softverbs";
        assert!(
            !outcome.status.success() && outcome.stderr.contains(cause),
            "{outcome}"
        );
    }
}

#[cfg(feature = "system-tests")]
#[test]
fn what_ibv_devinfo_says_of_a_profile_imports_as_that_device() {
    let host = Host::local();
    let devinfo = |profile: &str| {
        let mut devinfo = host.run("ibv_devinfo");
        devinfo
            .arg("-v")
            .env("SOFTVERBS_PROFILE", profile)
            .env("TMPDIR", host.home());
        devinfo.succeeds().stdout
    };
    for name in built_in(&host).iter().filter(|name| *name != "default") {
        let said = devinfo(name);
        imported(&host, &said, "");
        assert_eq!(devinfo("imported.toml"), said);
        let behaviour = |name| {
            let figures = figures(&host, name);
            let (_, rest) = figures.split_once("[entry]").unwrap();
            rest.split_once("[advertised]").unwrap().0.to_owned()
        };
        assert_eq!(behaviour("imported.toml"), behaviour(name));
    }
}

/// An adapter of no known driver, with some on-demand paging and no flag for its windows.
fn unknown_adapter() -> String {
    (RXE.replace("rxe0", "other0")
        .replace("0xffffff\n", "0x1234\n"))
    .replace("0x01223c76", "0x00201c76")
    .replace("general_odp_caps:", "general_odp_caps:\nODP_SUPPORT")
    .replace(
        "\trc_odp_caps:\n\t\t\t\t\tNO SUPPORT",
        "rc_odp_caps:\nSUPPORT_SEND\nSUPPORT_WRITE",
    )
}

#[test]
fn an_unknown_driver_gets_only_the_features_that_the_paste_shows() {
    let figures = imported(&Host::local(), unknown_adapter(), "");
    let on = (figures.lines()).filter_map(|line| line.strip_suffix(" = true"));
    assert_eq!(
        Vec::from_iter(on),
        ["atomics", "invalidation", "on_demand_paging"]
    );
    assert!(figures.contains("max_mw = 0\n"), "{figures}");
}

#[cfg(feature = "system-tests")]
#[test]
fn an_imported_device_reports_no_flag_that_the_paste_lacks() {
    let host = Host::local();
    imported(&host, unknown_adapter(), "");
    let mut devinfo = host.run("ibv_devinfo");
    devinfo.arg("-v").env("SOFTVERBS_PROFILE", "imported.toml");
    let said = devinfo.env("TMPDIR", host.home()).succeeds().stdout;
    let is_flag =
        |line: &&str| !line.is_empty() && line.chars().all(|c| c.is_ascii_uppercase() || c == '_');
    assert_eq!(
        Vec::from_iter(said.lines().map(str::trim).filter(is_flag)),
        [
            "SYS_IMAGE_GUID",
            "RC_RNR_NAK_GEN",
            "MEM_MGT_EXTENSIONS",
            "ODP_SUPPORT",
            "SUPPORT_SEND",
            "SUPPORT_WRITE"
        ]
    );
}
