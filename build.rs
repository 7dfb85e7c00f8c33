//! Generates bindings for the parts of the server that pgrx does not bind, and names the build.

use pgrx_pg_config::Pgrx;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::{env, error::Error, fs, io, path::Path};

const HEADERS: &str = "
#include \"postgres.h\"
#include \"access/brin_revmap.h\"
#include \"access/gin_private.h\"
#include \"access/ginxlog.h\"
#include \"access/heapam_xlog.h\"
#include \"access/nbtree.h\"
#include \"access/nbtxlog.h\"
#include \"catalog/partition.h\"
#include \"catalog/pg_inherits.h\"
#include \"catalog/pg_language.h\"
#include \"catalog/pg_statistic.h\"
#include \"lib/stringinfo.h\"
#include \"libpq/pqmq.h\"
#include \"storage/fsm_internals.h\"
#include \"storage/predicate.h\"
#include \"storage/proc.h\"
#include \"tcop/utility.h\"
#include \"utils/pgstat_internal.h\"
#include \"utils/relmapper.h\"
#include \"utils/timeout.h\"
#include \"utils/timestamp.h\"
";

const FUNCTIONS: &str = "_bt_(start_vacuum|end_vacuum|end_vacuum_callback|checkpage|pagedel\
    |delitems_vacuum|pendingfsm_init|pendingfsm_finalize|vacuum_needs_cleanup\
    |set_cleanup_info|allequalimage)\
    |initGinState|ginInsertCleanup|GinPage(IsRecyclable|DeletePostingItem)|PredicateLockPageCombine\
    |dshash_seq_(init|next|term)|RelationMapOidToFile(node|number)ForDatabase\
    |brinRevmap(Initialize|Terminate|DesummarizeRange)|brinGetTupleForHeapBlock\
    |fsm_(get|get_max|set)_avail|CheckDeadLockAlert|GetCurrentTimestamp|LockHeldByMe|find_all_inheritors|get_partition_ancestors\
    |pq_redirect_to_shm_mq|pq_parse_errornotice\
    |standard_ProcessUtility|RegisterTimeout|enable_timeout_every|disable_timeout|get_timeout_active\
    |get_timeout_(finish_time|indicator)|err(start|code|context_msg|msg_internal|detail_internal|hint|finish)";
const TYPES: &str = "BT(VacState|PendingFSM|VacuumPosting|VacuumPostingData|CycleId\
    |PageOpaqueData|MetaPageData|Options)|Brin(Revmap|Tuple)|FormData_pg_inherits|FSMPageData\
    |Gin(State|PageOpaqueData|PostingList)|PostingItem|ginxlogDeletePage\
    |dshash_(table|table_item|seq_status)|PgStat_(LocalState|HashKey)|PgStatShared_(HashEntry|Common|Relation)\
    |TimeoutId|timeout_handler_proc|xl_heap_(prune|vacuum|freeze_tuple)|xl_btree_reuse_page";
const OPAQUE_TYPES: &str = "PgStat_(Snapshot|ShmemControl)";
const CONSTANTS: &str = "pgStatLocal|BTP_.*|BT_(IS_POSTING|OFFSET_MASK|PIVOT_HEAP_TID_ATTR)|INDEX_ALT_TID_MASK|XLOG_HEAP2_.*|XLOG_BTREE_REUSE_PAGE\
    |GIN_(DATA|LEAF|DELETED|META|LIST|INCOMPLETE_SPLIT|COMPRESSED|ROOT_BLKNO|CURRENT_VERSION)\
    |GIN_SEGMENT_(DELETE|REPLACE)|XLOG_GIN_(VACUUM_.*|DELETE_PAGE)\
    |BRIN_PLACEHOLDER_MASK|(C|INTERNAL)languageId|InheritsRelationId|StatisticRelidAttnumInhIndexId";
/// pgrx has these from 16 on, or the server no longer does.
const ONLY_ON_15: &str = "heap_(prepare|execute)_freeze_tuple|log_heap_freeze";

fn digest(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_file() {
        fs::read(path)?.hash(hasher);
        return Ok(());
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut entries = entries.collect::<io::Result<Vec<_>>>()?;
    entries.sort();
    entries.iter().try_for_each(|entry| digest(entry, hasher))
}

/// Differs whenever the layout of what a leader shares with its workers may.
fn name_the_build() -> Result<(), Box<dyn Error>> {
    let mut hasher = DefaultHasher::new();
    for path in ["src", "model/src", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={path}");
        digest(Path::new(path), &mut hasher)?;
    }
    let compiler = std::process::Command::new(env::var("RUSTC")?).arg("--version").output()?;
    (compiler.stdout, env::var("PROFILE")?, env::var("CARGO_CFG_FEATURE")?).hash(&mut hasher);
    println!("cargo::rustc-env=VACUUM_EXT_BUILD={:016x}", hasher.finish());
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    name_the_build()?;
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=PGRX_PG_CONFIG_PATH");
    println!("cargo::rerun-if-env-changed=PGRX_HOME");
    let major = (15..=18)
        .find(|major| env::var_os(format!("CARGO_FEATURE_PG{major}")).is_some())
        .ok_or("choose a server with one of the features pg15, pg16, pg17 and pg18")?;
    let server = Pgrx::from_config()?.get(&format!("pg{major}"))?;

    // A test that needs one of these counts as ignored on a server without it.
    for extension in ["citus", "pg_cron", "rum", "vector"] {
        println!("cargo::rustc-check-cfg=cfg(has_{extension})");
        if server.extension_dir()?.join(format!("{extension}.control")).exists() {
            println!("cargo::rustc-cfg=has_{extension}");
        }
    }

    let mut builder = bindgen::builder()
        .header_contents("vacuum_ext.h", HEADERS)
        .clang_arg(format!("-I{}", server.includedir_server()?.display()))
        .clang_args(server.cppflags()?.to_string_lossy().split_whitespace())
        .allowlist_recursively(false)
        .allowlist_function(FUNCTIONS)
        .allowlist_type(TYPES)
        .allowlist_type(OPAQUE_TYPES)
        .opaque_type(OPAQUE_TYPES)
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
