//! `softverbs header`, and the functions that it declares.

use std::fs;

use crate::common::{Host, Run};

/// Builds `optional.c` with no library of ours, and runs it with and without the device.
fn runs_anywhere(compiler: &str, flags: &str) {
    let host = Host::local();
    let header = host.softverbs().arg("header").succeeds().stdout;
    fs::write(host.home().join("softverbs.h"), header).unwrap();
    fs::write(host.home().join("test.c"), include_str!("optional.c")).unwrap();
    let flags = format!("{flags} -pedantic -Wall -Wextra -Werror test.c -o test -ldl");
    host.command(compiler).args(flags.split(' ')).succeeds();
    assert_eq!(host.run("./test").succeeds().stdout, "fired 1\n");
    let mut alone = host.command(host.home().join("test"));
    assert_eq!(alone.succeeds().stdout, "skipped\n");
}

#[test]
fn one_c_binary_runs_with_and_without_softverbs() {
    runs_anywhere("cc", "-std=c99");
}

#[cfg(feature = "system-tests")]
#[test]
fn so_does_one_in_cpp() {
    runs_anywhere("c++", "-x c++ -std=c++11");
}

#[cfg(feature = "system-tests")]
#[test]
fn python_finds_the_functions_with_ctypes() {
    let script = "
import ctypes
here = ctypes.CDLL(None, use_errno=True)
fault = here.softverbs_fault_arm(b'call=ibv_get_device_list,errno=EIO')
print(here.ibv_get_device_list(None), ctypes.get_errno(), here.softverbs_fault_fired(fault))
print(here.softverbs_fault_clear(fault), here.ibv_get_device_list(None) != 0)";
    let host = Host::local();
    let outcome = host.run("/usr/bin/python3").args(["-c", script]).succeeds();
    assert_eq!(outcome.stdout, "0 5 1\n0 True\n");
}
