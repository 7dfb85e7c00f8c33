# shellcheck shell=bash
# The launcher beside autovacuum: a whole day, an append-only table, and more work than the limit allows.

# Transactions a second.
day_rate=680
same_limit='cost_limit => 200, max_cost_limit => 200'

# Five times a second: whether any vacuum is at work, and the size of each relation.
watch_twin() {
    exec taskset -c "$(cores_of "$1")" psql --no-psqlrc --quiet --no-align --tuples-only --field-separator ' ' \
        >"$dir/$1/samples" <<<"
        SELECT 'busy', (count(*) > 0)::int FROM pg_stat_progress_vacuum UNION ALL
        SELECT relname, pg_relation_size(oid) / 8192 FROM pg_class
        WHERE relname ~ '^(queue|accounts|events|log|documents)' AND relkind IN ('r', 'i') \watch 0.2"
}

# Every five seconds: how many rows the README's alert returns.
watch_alert() { exec psql --no-psqlrc --quiet --no-align --tuples-only >"$dir/alerts" <<<"
    SELECT count(*) FROM vacuum_ext.health() WHERE severity <> 'ok' \watch 5"; }

# Takes a twin, the day's seconds, and the rate.
live_day() {
    local hour_ms=$(($2 * 1000 / 24)) watcher chores=()
    watch_twin "$1" &
    watcher=$!
    if [[ $1 == ours ]]; then
        watch_alert &
        watcher+=" $!"
    fi
    play "$1" purge --define "hour_ms=$hour_ms" --transactions 23 &
    chores+=($!)
    play "$1" report --define "hour_ms=$hour_ms" --transactions 3 &
    chores+=($!)
    play "$1" application --define first=1 --define last=68 --client 8 --rate "$3" --time "$2" \
        --log --log-prefix "$dir/$1/latency"
    xargs kill <<<"$watcher"
    wait "${chores[0]}" && wait "${chores[1]}"
}

# In milliseconds, from when each transaction was due.
latency_at() { cut -d' ' -f3 "$dir/$1"/latency.* | sort -n | awk "{ v[NR] = \$1 } END { print v[int(NR * $2)] / 1000 }"; }
# Vacuums would run back to back at this many transactions a second, if each cost what it does now.
highest_rate() {
    awk -v rate=$day_rate '$1 == "busy" { busy += $2; all++ } END { print rate * all / busy }' "$dir/$1/samples"
}
most_pages() { awk -v name="$2" '$1 == name && $2 > most { most = $2 } END { print most }' "$dir/$1/samples"; }
logged() { grep -c "$2" "$dir/$1/log" || true; }

record_vacuums() {
    local counts="SELECT sum(vacuum_count - 1) || ' ' || sum(autovacuum_count) FROM pg_stat_user_tables
        WHERE schemaname = 'public'" ours autovacuums
    read -r ours autovacuums < <(in_twin ours sql "$counts")
    record "$1" 'autovacuums' "$(in_twin core sql "$counts" | cut -d' ' -f2)" "$autovacuums" -
    record "$1" 'our share of vacuums, %' - "$(calc "100 * $ours / ($ours + $autovacuums)")" - 95..
    read -r ours autovacuums < <(in_twin ours sql "$counts AND relname <> 'log'")
    record "$1" 'the same without the log' - "$(calc "100 * $ours / ($ours + $autovacuums)")" -
    record "$1" 'cancelled or forced' - "$(logged ours 'canceling autovacuum\|to prevent wraparound')" - ..0
}

section_day() {
    local name='a day' relation claims='SELECT percentile_disc(0.99) WITHIN GROUP (ORDER BY buffers) FROM claims'
    begin_section day "\"core\" has a tuned autovacuum, and \"ours\" the launcher too; ratio is ours over core"
    make_twins "$SCALE" "$same_limit"
    both note_written morning
    both live_day "$(scaled 1200)" "$day_rate"
    record_vacuums "$name"
    record "$name" 'looks that found an alert' - "$(grep -c '^[1-9]' "$dir/alerts" || true)" - ..0
    both note_written evening
    both freeze_application
    both note_written frozen
    record_twins "$name" 'vacuuming wrote, MB' ..0.5 written_between morning frozen 'wal + data - own_wal - own_data'
    record_twins "$name" 'of that, WAL' '' written_between morning frozen 'wal - own_wal'
    record_twins "$name" 'of that, the last freeze' '' written_between evening frozen 'wal + data'
    record_twins "$name" 'the cluster wrote, MB' '' written_between morning frozen 'wal + data'
    record_twins "$name" 'rate that fills the throttle' 2.. highest_rate
    record_twins "$name" 'buffers of a claim, p99' ..0.5 ask "$claims"
    record_twins "$name" 'the same between reports' ..0.5 ask "$claims WHERE NOT at <@ ANY (TABLE reports)"
    record_twins "$name" 'latency at p50, ms' '' latency_at 0.5
    record_twins "$name" 'latency at p99, ms' ..1.1 latency_at 0.99
    while read -r relation; do
        record_twins "$relation" 'most pages' ..1.05 most_pages "$relation"
    done < <(cut -d' ' -f1 "$dir/core/samples" | grep -vx 'busy\|' | sort -u)
    both check_application
    in_twin ours sql "COPY (SELECT * FROM vacuum_ext.history ORDER BY started_at) TO STDOUT (FORMAT csv, HEADER)" \
        >"$target_root/bench/day-history.csv"
    drop_twins
}

append_to_log() { play "$1" application --define first=59 --define last=68 --client 4 --rate 400 --time "$2"; }

section_append() {
    begin_section append "the day's log alone, for four checkpoints; ratio is ours over core"
    make_twins 10 "$same_limit"
    both note_written before
    both append_to_log "$(scaled 120)"
    both note_written appended
    both freeze_application
    both note_written frozen
    record_twins 'an append-only log' 'all WAL, MB' ..0.7 written_between before frozen wal
    record_twins 'an append-only log' 'all data written, MB' '' written_between before frozen data
    both check_application
    drop_twins
}

# Takes a twin. Prints the seconds from the end of the burst until its work is done.
work_off_burst() {
    local ended
    play "$1" application --define first=21 --define last=50 --client 4 --rate 2000 --time 45
    ended=$SECONDS
    until [[ $(sql "SELECT n_dead_tup < 0.05 * n_live_tup AND NOT EXISTS (SELECT FROM pg_stat_progress_vacuum p WHERE p.relid = t.relid)
        FROM pg_stat_user_tables t WHERE relname = 'accounts'") == t ]]; do sleep 0.5; done
    echo $((SECONDS - ended)) >"$dir/$1/seconds"
}

seconds_of() { cat "$dir/$1/seconds"; }

# Prints the highest cost limit, once it has risen and is back where it was.
follow_limit() {
    local limit highest=$1
    until limit=$(sql 'SELECT current_cost_limit FROM vacuum_ext.launcher') && ((limit == $1 && highest > $1)); do
        highest=$((limit > highest ? limit : highest))
        ((SECONDS < $2)) || die "the cost limit has been up to $highest, and is $limit"
        sleep 0.5
    done
    echo "$highest"
}

section_burst() {
    local name='45 s of 2,000 updates a second' follower
    begin_section burst "a cost limit of 10, and start() with its defaults; ratio is ours over core"
    make_twins 30 '' 'autovacuum_vacuum_cost_limit = 10'
    in_twin ours follow_limit 10 $((SECONDS + 600)) >"$dir/highest" &
    follower=$!
    both work_off_burst
    wait "$follower"
    record_twins "$name" 'seconds to work it off' ..1 seconds_of
    record "$name" 'highest cost limit' 10 "$(<"$dir/highest")" -
    record "$name" 'cost limit afterwards' 10 "$(in_twin ours sql 'SELECT current_cost_limit FROM vacuum_ext.launcher')" - ..10
    drop_twins
}
