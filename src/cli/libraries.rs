//! The libraries inside this executable, and their copies on disk.

use std::path::PathBuf;
use std::{env, fs, io, process};

macro_rules! embed {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!(env!("OUT_DIR"), "/", $name)))),*]
    };
}

pub static FILES: [(&str, &[u8]); 4] = embed!(
    "libibverbs.so.1",
    "librdmacm.so.1",
    "libibverbs.so",
    "librdmacm.so"
);

pub fn unpack() -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let hash = env!("SOFTVERBS_LIBRARIES_HASH");
    let directory = env::temp_dir().join(format!("softverbs-{user}/{hash}"));
    fs::create_dir_all(&directory)?;
    for (name, bytes) in FILES {
        if !directory.join(name).exists() {
            let partial = directory.join(format!("{name}.{}", process::id()));
            fs::write(&partial, bytes)?;
            fs::rename(partial, directory.join(name))?;
        }
    }
    Ok(directory)
}
