# shellcheck shell=bash
# A disk with a millisecond of latency, a cold cache, and each side's defaults.

slow_workloads=(sparse everyday random_keys purge documents)
declare -A slow_rows=([sparse]=4000000 [everyday]=1000000 [random_keys]=2000000 [purge]=4000000 [documents]=500000)
declare -A slow_goals=([sparse]=5 [everyday]=3 [random_keys]=3.5 [purge]=8 [documents]=5)
tuned_for_slow_disk=(maintenance_io_concurrency=128 io_workers=32 io_max_concurrency=128)

# Puts database "run" on the slow disk, with nothing but its catalogs in any cache.
mount_slow_disk() {
    folder=$cluster/data/base/$(sql "SELECT oid FROM pg_database WHERE datname = 'run'")
    in_run quietly sql 'CREATE EXTENSION pg_prewarm' "SELECT pg_prewarm(oid) FROM pg_class
        WHERE relkind IN ('r', 'i') AND relnamespace = 'pg_catalog'::regnamespace"
    coproc slow_disk { as_root "$target_root/release/vacuum_ext_slow_disk" "$folder"; }
    disk_pid=$!
    at_exit unmount_slow_disk "$folder"
    ask_slow_disk
    in_run quietly sql 'SELECT 1'
    ask_slow_disk
}

unmount_slow_disk() { if as_root mountpoint --quiet "$1"; then as_root umount --lazy "$1"; fi; }

# Sets `read_mb` and `depth`, since the last call.
ask_slow_disk() { echo >&"${slow_disk[1]}" && read -r read_mb depth <&"${slow_disk[0]}"; }

# Takes a statement, and perhaps a SET to run before it. Sets `ms`, `read_mb` and `depth`.
measure_slowly() {
    clone
    mount_slow_disk
    ms=$(times_of "${@:2}" "$1" | tail -n 1)
    ask_slow_disk
    # A map that is all-visible has no stub left, so no index has been spared.
    expect "pages that $1 left" "$(in_run sql "SELECT relpages - all_visible
        FROM pg_class, pg_visibility_map_summary(oid) WHERE oid = 't'::regclass")" 0
    drop_slow_run
}

drop_slow_run() {
    unmount_slow_disk "$folder"
    # This closes the last files, which ends the mount's process.
    sql 'DROP DATABASE run'
    wait "$disk_pid"
}

# The same, with the median of several in `ms`.
time_slowly() {
    local run times=()
    for ((run = 0; run < ${PAIRS:-3}; run++)); do
        measure_slowly "$@"
        times+=("$ms")
    done
    ms=$(median "${times[@]}")
}

# Takes a case and a goal. Leaves our time in `ms`.
race_slowly() {
    local core
    time_slowly 'VACUUM t'
    core=("$ms" "$read_mb" "$depth")
    time_slowly "$ours"
    record "$1" ms "${core[0]}" "$ms" "$(calc "${core[0]} / $ms")" "$2"
    record "$1" 'read, MB' "${core[1]}" "$read_mb" "$(calc "${core[1]} / $read_mb")"
    record "$1" 'reads under way' "${core[2]}" "$depth" -
}

# Takes a statement, which runs under a throttle. Sets `ms` to what a read of another table takes meanwhile.
measure_bystander() {
    local vacuum
    clone
    in_run quietly sql "CREATE TABLE other WITH (fillfactor = 10) AS SELECT repeat('x', 700) FROM generate_series(1, 30000)" \
        'VACUUM FREEZE other' CHECKPOINT
    restart cpu
    mount_slow_disk
    in_run quietly sql 'SET vacuum_cost_delay = 2' "$1" &
    vacuum=$!
    ms=$(in_run run_psql --file "$repo/bench/workloads/bystander.sql")
    wait "$vacuum"
    drop_slow_run
}

section_slow() {
    local name unadvised beside_core ours="SELECT * FROM vacuum_ext.vacuum('t')"
    local -A our_times
    begin_section slow "1 ms for each read, fsync and full-page writes off; ratio is core over ours"
    [[ -e /dev/fuse ]] || die "the slow disk needs /dev/fuse"
    env -C "$repo" CARGO_TARGET_DIR="$target_root" cargo build --locked --quiet --release --package vacuum_ext_slow_disk
    for name in "${slow_workloads[@]}"; do
        use_template "$name" "$(scaled "${slow_rows[$name]}")"
        race_slowly "$name" "${slow_goals[$name]}.."
        our_times[$name]=$ms
    done

    use_template everyday "$(scaled "${slow_rows[everyday]}")"
    measure_slowly "$ours" 'SET vacuum_cost_delay = 2' 'SET maintenance_io_concurrency = 0'
    unadvised=("$ms" "$read_mb")
    measure_slowly "$ours" 'SET vacuum_cost_delay = 2'
    record 'throttled, without and with advice' ms "${unadvised[0]}" "$ms" "$(calc "${unadvised[0]} / $ms")"
    record 'throttled, without and with advice' 'read, MB' "${unadvised[1]}" "$read_mb" \
        "$(calc "${unadvised[1]} / $read_mb")" 0.91..

    measure_bystander 'VACUUM t'
    beside_core=$ms
    measure_bystander "$ours"
    record "throttled, the application's read" ms "$beside_core" "$ms" "$(calc "$beside_core / $ms")" 1..

    ((PG >= 18)) || return 0
    restart cpu "${tuned_for_slow_disk[@]}"
    for name in "${slow_workloads[@]}"; do
        use_template "$name" "$(scaled "${slow_rows[$name]}")"
        time_slowly 'VACUUM t'
        record "$name, core tuned" ms "$ms" "${our_times[$name]}" "$(calc "$ms / ${our_times[$name]}")" 1.5..
    done
}
