//! Generates bindings for the parts of the server that pgrx does not bind.

use pgrx_pg_config::Pgrx;
use std::{env, error::Error, path::Path};

const HEADERS: &str = "
#include \"postgres.h\"
#include \"access/heapam_xlog.h\"
#include \"access/nbtree.h\"
#include \"catalog/partition.h\"
#include \"catalog/pg_inherits.h\"
#include \"tcop/utility.h\"
#include \"utils/timeout.h\"
";

const FUNCTIONS: &str = "_bt_(start_vacuum|end_vacuum|end_vacuum_callback|checkpage|pagedel\
    |delitems_vacuum|pendingfsm_init|pendingfsm_finalize)|find_all_inheritors|get_partition_ancestors\
    |standard_ProcessUtility|RegisterTimeout|enable_timeout_every|disable_timeout|get_timeout_active\
    |get_timeout_finish_time|err(start|code|msg_internal|detail_internal|hint|finish)";
const TYPES: &str = "BT(VacState|PendingFSM|VacuumPosting|VacuumPostingData|CycleId\
    |PageOpaqueData)|TimeoutId|timeout_handler_proc|xl_heap_(prune|vacuum|freeze_tuple)";
const CONSTANTS: &str = "BTP_.*|BT_(IS_POSTING|OFFSET_MASK)|INDEX_ALT_TID_MASK|XLOG_HEAP2_.*";
/// pgrx has these from 16 on, or the server no longer does.
const ONLY_ON_15: &str = "heap_(prepare|execute)_freeze_tuple|log_heap_freeze";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=PGRX_PG_CONFIG_PATH");
    println!("cargo::rerun-if-env-changed=PGRX_HOME");
    let major = (15..=18)
        .find(|major| env::var_os(format!("CARGO_FEATURE_PG{major}")).is_some())
        .ok_or("choose a server with one of the features pg15, pg16, pg17 and pg18")?;
    let server = Pgrx::from_config()?.get(&format!("pg{major}"))?;

    let mut builder = bindgen::builder()
        .header_contents("vacuum_ext.h", HEADERS)
        .clang_arg(format!("-I{}", server.includedir_server()?.display()))
        .clang_args(server.cppflags()?.to_string_lossy().split_whitespace())
        .allowlist_recursively(false)
        .allowlist_function(FUNCTIONS)
        .allowlist_type(TYPES)
        .allowlist_var(CONSTANTS)
        .default_enum_style(bindgen::EnumVariation::ModuleConsts)
        .override_abi(bindgen::Abi::CUnwind, ".*")
        .generate_comments(false);
    if major == 15 {
        builder = builder.allowlist_function(ONLY_ON_15);
    }
    builder.generate()?.write_to_file(Path::new(&env::var("OUT_DIR")?).join("server.rs"))?;
    Ok(())
}
