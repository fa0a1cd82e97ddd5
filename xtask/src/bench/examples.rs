//! The examples of the Rust API, and its ping-pong in C. All run under `softverbs run`, as perftest
//! does, so the device is the same code, and the API is all that differs.

use std::path::{Path, PathBuf};

use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::cores::Cores;
use crate::pair;
use crate::tools::{self, cargo};

#[derive(Clone, Copy, PartialEq)]
pub enum Example {
    PingPong,
    PingPongInC,
    /// Reads of 1 MiB, each awaited as a future.
    ReadBandwidth,
}

impl Example {
    pub fn name(self) -> &'static str {
        match self {
            Self::PingPong => "Rust API ping-pong",
            Self::PingPongInC => "the same in C",
            Self::ReadBandwidth => "Rust API reads through futures",
        }
    }

    /// The mean time of one message or read, in seconds.
    pub fn measure(self, softverbs: &Path, cores: Cores, rounds: usize) -> Result<f64> {
        let (program, rounds) = (self.build()?, rounds.to_string());
        let ends = [("server", cores.server), ("client", cores.client)];
        let [mut server, mut client] = ends.map(|(role, core)| {
            let mut command = pair::softverbs_run(softverbs);
            let address = format!("{}:7471", pair::LOOPBACK);
            command.arg(program).args([role, &address, &rounds]);
            core.pin_command(&mut command);
            command
        });
        let output = pair::run(&mut server, &mut client)?;
        let figure = |line: &str| line.split_once(" µs each ")?.0.parse::<f64>().ok();
        let micros = output.lines().find_map(figure);
        Ok(micros.with_context(|| format!("no result in the output:\n{output}"))? * 1e-6)
    }

    /// Builds all the programs at the first call, so that no build comes between two figures that are compared.
    fn build(self) -> Result<&'static Path> {
        static PROGRAMS: OnceLock<[PathBuf; 3]> = OnceLock::new();
        if PROGRAMS.get().is_none() {
            let rust = tools::target_directory()?.join("optimized/examples/ping_pong");
            let c = rust.with_file_name("ping_pong_c");
            let reads = rust.with_file_name("read_bandwidth");
            tools::run(&mut cargo(
                "build --profile optimized --no-default-features --features tokio --example ping_pong --example read_bandwidth",
            ))?;
            let mut cc = tools::cc();
            cc.args(["-O2", "xtask/src/bench/ping_pong.c", "-o"]);
            tools::run(cc.arg(&c).args(["-lrdmacm", "-libverbs"]))?;
            PROGRAMS.get_or_init(|| [rust, c, reads]);
        }
        Ok(&PROGRAMS.wait()[self as usize])
    }
}
