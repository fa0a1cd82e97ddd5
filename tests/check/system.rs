//! `--system`, with our own library as the system's. That one gives the checker no hints, so these tests show
//! what calls, completions and memory hooks alone decide. `tests/interop` has the same on kernel Soft-RoCE.

use std::path::Path;
use std::process::Command;

use libtest_mimic::Trial;
use serde_json::Value;

use crate::common::{Host, Run, SOFTVERBS, compile, listens_on_cm};
use crate::samples::cases;
use crate::{FOUND_ERRORS, MISTAKES, REPORT, findings, sample, titles, trial};

/// `softverbs SUBCOMMAND --system OPTIONS -- PROGRAM`, under `softverbs run`.
fn on_system(
    host: &Host,
    subcommand: &str,
    options: &[&str],
    program: impl AsRef<Path>,
) -> Command {
    let mut command = host.run(SOFTVERBS);
    command.args([subcommand, "--system"]).args(options);
    command.arg("--").arg(program.as_ref());
    command
}

pub fn check(host: &Host, options: &[&str], program: impl AsRef<Path>) -> Command {
    on_system(
        host,
        "check",
        &[&["--report", REPORT], options].concat(),
        program,
    )
}

fn program() -> std::path::PathBuf {
    compile("check-system", &["tests/check/system.c"])
}

pub fn trials() -> Vec<Trial> {
    let mut trials = single::trials();
    for (case, rule) in cases(&MISTAKES) {
        trials.push(trial(format!("system::mistakes::{case}"), move |host| {
            let outcome = check(host, &["--allow", "leak"], &*MISTAKES)
                .arg(&case)
                .finish();
            assert!(outcome.stdout.starts_with("ok"), "{outcome}");
            let found = findings(host, REPORT);
            assert!(found.len() == 1 && found[0]["rule"] == rule, "{outcome}");
            assert!(
                crate::stacks::names_a_line_of(&found[0], &case),
                "{outcome}"
            );
        }));
    }
    for (case, _) in cases(&sample("founding")) {
        trials.push(trial(format!("system::founding::{case}"), move |host| {
            let outcome = check(host, &[], sample("founding")).arg(&case).succeeds();
            assert_eq!(titles(&findings(host, REPORT)), ["note[leak]"], "{outcome}");
        }));
    }
    trials
}

mod single {
    use super::*;

    tests! { "system":
        fn a_library_that_is_loaded_at_run_time_is_observed(host) {
            let plugin = compile("plugin.so", &["tests/check/loader.c", "-shared", "-fPIC"]);
            let runpath = format!("-Wl,--enable-new-dtags,-rpath,{}", plugin.parent().unwrap().display());
            let program = compile("check-dlvsym", &["tests/check/dlvsym.c", &runpath]);
            let outcome = check(host, &["--allow", "leak"], program).arg("plugin.so").finish();
            assert_eq!(outcome.status.code(), Some(FOUND_ERRORS), "{outcome}");
            assert_eq!(outcome.stdout, "success\n");
            assert_eq!(titles(&findings(host, REPORT)), ["error[missing-access]", "error[wrong-state]"]);
        }

        fn connections_of_the_cm_raise_no_alarm(host) {
            let rping = |role| {
                let mut command = check(host, &[], "rping");
                command.args([role, "-a", host.address(), "-C", "3", "-V"]).start()
            };
            let server = rping("-s");
            server.wait_until("it listens", || softverbs_os::procfs::descendants(server.id(), &[]).into_iter().any(listens_on_cm));
            for outcome in [rping("-c").succeeds(), server.succeeds()] {
                assert!(outcome.stderr.contains("0 errors, 0 warnings"), "{outcome}");
            }
        }

        fn an_object_of_a_vendor_call_passes_and_is_counted(host) {
            let outcome = check(host, &["--allow", "leak"], program()).arg("vendor").succeeds();
            assert_eq!(outcome.stdout, "SUCCESS 0 ");
            assert!(outcome.stderr.contains("0 errors, 0 warnings"), "{outcome}");
            assert!(outcome.stderr.contains("Not watched: 1 object from"), "{outcome}");
        }

        fn a_call_fault_fails_the_chosen_call(host) {
            let options = ["--fault", "call=ibv_reg_mr,nth=2,errno=ENOMEM", "--require", "faults"];
            let outcome = on_system(host, "run", &options, program()).arg("regions").succeeds();
            assert_eq!(outcome.stdout, "0 ENOMEM 0 ");
        }

        fn a_request_fault_fails_the_chosen_request_and_flushes_the_next(host) {
            for style in ["list", "batch"] {
                let options = ["--allow", "leak", "--fault", "op=send,nth=2,status=RETRY_EXC_ERR"];
                let outcome = check(host, &options, program()).arg(style).succeeds();
                assert_eq!(outcome.stdout, "0:0 1:12 2:5 ", "{style}");
                assert!(outcome.stderr.contains("0 errors, 0 warnings"), "{outcome}");
            }
        }

        fn what_needs_our_device_is_refused(host) {
            for (option, value, words) in [
                ("--profile", "mlx5", "--profile describes our own device"),
                ("--fault", "port=down", "--system can fail only calls"),
            ] {
                let outcome = on_system(host, "run", &[option, value], "true").finish();
                assert!(!outcome.status.success() && outcome.stderr.contains(words), "{outcome}");
            }
        }

        fn ps_says_why_a_send_waits(host) {
            let running = on_system(host, "run", &[], program()).arg("stuck").start();
            running.wait_until_it_prints("posted");
            let mut ps = host.softverbs();
            ps.args(["ps", "--json", &running.id().to_string()]).env_remove("SOFTVERBS_FABRIC");
            let report: Value = serde_json::from_str(&ps.succeeds().stdout).unwrap();
            let processes = report["processes"].as_array().unwrap().iter();
            let qps = processes.flat_map(|process| process["qps"].as_array().unwrap());
            let qps = Vec::from_iter(qps.filter(|qp| qp["link"] == "adapter"));
            assert_eq!(qps.len(), 2, "{report}");
            assert_eq!(qps[0]["peer"]["pid"], running.id(), "{report}");
            assert_eq!(qps[0]["stuck"][0]["reason"], "no-receive", "{report}");
        }

        fn memory_does_not_grow_with_the_messages(host) {
            let program = compile("check-steady", &["tests/check/steady.c"]);
            let growth: i64 = check(host, &[], program).succeeds().stdout.trim().parse().unwrap();
            assert!(growth < 16 << 10, "the heap grew by {growth} bytes");
        }
    }
}
