# shellcheck shell=bash
# A frozen terabyte that takes no disk space: sparse files, and a map that calls every page frozen.

# Prints a visibility map for this many heap pages, a multiple of four.
frozen_map() {
    local bytes=$(($1 / 4)) per_page=8168 bits
    # No LSN, checksum or flags; lower 24; upper and special 8192; 8 kB, layout 4. Little-endian.
    local header='\0\0\0\0\0\0\0\0\0\0\0\0\x18\0\0\x20\0\x20\x04\x20\0\0\0\0'
    printf -v bits '%*s' "$per_page" ''
    bits=${bits// /$'\xff'}
    for (( ; bytes > 0; bytes -= per_page)); do printf "$header%s" "${bits:0:bytes}"; done
    head --bytes $((-bytes)) /dev/zero
}

# Takes a statement and the table's pages. Sets `ms`.
measure_frozen() {
    in_run sql "UPDATE pg_class SET relpages = 0, relallvisible = 0 WHERE oid = 't'::regclass"
    ms=$(times_of "$1")
    [[ $(in_run sql "SELECT relpages, relallvisible FROM pg_class WHERE oid = 't'::regclass") == "$2|$2" ]] ||
        die "pg_class does not count $2 all-visible pages after $1"
}

section_terabyte() {
    local main=$cluster segments pages file segment pair no_checksums=() core_ms=() our_ms=() workload=
    begin_section terabyte "all pages frozen; ratio is core over ours"
    segments=$(scaled 1024)
    pages=$((segments * 131072))

    # The map's pages have no checksum, so this needs a cluster of its own.
    stop_cluster "$main"
    ((PG < 18)) || no_checksums=(--no-data-checksums)
    create_cluster "$scratch/terabyte" "${no_checksums[@]}"
    restart cpu
    sql 'CREATE DATABASE run'
    file=$cluster/data/$(in_run sql 'CREATE EXTENSION vacuum_ext' 'CREATE TABLE t (i int)' \
        "SELECT pg_relation_filepath('t')")
    stop_cluster "$cluster"
    truncate --size 1G "$file"
    for ((segment = 1; segment < segments; segment++)); do truncate --size 1G "$file.$segment"; done
    frozen_map "$pages" >"${file}_vm"
    give_to_server_user "$file"*
    restart cpu

    # Core's first run makes a free space map, which a real table would have.
    measure_frozen "$(core_vacuum)" "$pages"
    measure_frozen "$(our_vacuum)" "$pages"
    record 'frozen terabyte, after a restart' ms - "$ms" -
    for ((pair = 0; pair < ${PAIRS:-3}; pair++)); do
        measure_frozen "$(core_vacuum)" "$pages"
        core_ms+=("$ms")
        measure_frozen "$(our_vacuum)" "$pages"
        our_ms+=("$ms")
    done
    record_pairs 'frozen terabyte' ms core_ms our_ms 100..

    stop_cluster "$cluster" immediate
    rm -rf "$cluster"
    use_cluster "$main"
}
