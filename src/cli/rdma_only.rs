//! `--rdma-only`: the variables that make middleware use verbs, and not its own shared memory or TCP.

use std::env;

use super::Failure;
use super::variables::{self, Variables};
use softverbs_model::settings;

pub const VARIABLE: &str = "SOFTVERBS_RDMA_ONLY";

const MIDDLEWARE: &[(&str, &str)] = &[
    // UCX, on which Open MPI, MPICH and NIXL run.
    ("UCX_TLS", "ib,self"),
    // The strong fence of UCX 1.22 reads through a key that it has only on Mellanox adapters.
    ("UCX_FENCE_MODE", "weak"),
    // UCX 1.13 has no fence mode, and would say so in every process.
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    ("OMPI_MCA_pml", "ucx"),
    ("OMPI_MCA_btl", "self"),
    // In Open MPI 4 only `sm` has `MPI_Win_allocate_shared`. The priority gives UCX all other windows.
    ("OMPI_MCA_osc", "ucx,sm"),
    ("OMPI_MCA_osc_ucx_priority", "101"),
    // By default Open MPI takes UCX only for Mellanox adapters.
    ("OMPI_MCA_opal_common_ucx_tls", "any"),
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    // MPICH then treats every rank as remote.
    ("MPIR_CVAR_NOLOCAL", "1"),
    ("FI_PROVIDER", "verbs"),
    ("NCCL_NET", "IB"),
    ("NCCL_P2P_DISABLE", "1"),
    ("NCCL_SHM_DISABLE", "1"),
    ("NCCL_NVLS_ENABLE", "0"),
    // The device cannot register GPU memory, so NCCL must stage its data in host memory.
    ("NCCL_NET_GDR_LEVEL", "LOC"),
];

/// The names that Open MPI 4 passes to ranks on other hosts. It is the list that `--tune` files fill:
/// the documented `mca_base_env_list` makes `mpirun` refuse the user's own `-x`.
const OPEN_MPI_4_LIST: &str = "OMPI_MCA_mca_base_env_list_internal";
/// The same for Open MPI 5, which takes patterns. MPICH passes on all variables by default.
const OPEN_MPI_5_LIST: &str = "PMIX_MCA_pmdl_ompi_include_envars";

/// Adds the middleware's variables to `all`, if `all` has the option on. The user's own values stay.
pub fn add(all: &mut Variables) -> Result<(), Failure> {
    let is_on = settings::switch(&|name| all.get(name), VARIABLE);
    if !is_on.map_err(|error| variables::refuse(error.to_string(), |_| false))? {
        return Ok(());
    }
    // Another host keeps its own `PATH`, and Open MPI passes on its own variables anyway.
    let names = all.names().chain(MIDDLEWARE.iter().map(|(name, _)| *name));
    let passed: Vec<_> = names
        .filter(|name| *name != "PATH" && !name.starts_with("OMPI_"))
        .collect();
    let lists = [
        (OPEN_MPI_4_LIST, &*passed.join(";")),
        (OPEN_MPI_5_LIST, &*format!("OMPI_*,{}", passed.join(","))),
    ];
    for (name, value) in MIDDLEWARE.iter().chain(&lists) {
        if env::var_os(name).is_none() {
            all.set(name, value);
        }
    }
    Ok(())
}
