# shellcheck shell=bash
# Rounds of updates, each followed by a vacuum: what `auto` saves over `complete`, and at what cost.

churned_relations=(t t_pkey t_covering t_branch t_balance)

# Takes a strategy, the table's rows and the rounds. Every strategy sees the same updates.
# Prints the runs that skipped Reap, the buffers touched, the growth of the table and its indexes
# over the second half, and each relation's pages.
churn_with() {
    local round relation statements=('SELECT setseed(0.5) \g /dev/null')
    local pages="(pg_total_relation_size('t') / 8192.0)"
    for ((round = 1; round <= $3; round++)); do
        statements+=("CALL churn($2);"
            "SELECT :skipped + (strategy <> 'complete')::int AS skipped,
                :buffers + buffer_hits + buffer_reads AS buffers
            FROM vacuum_ext.vacuum('t', strategy => '$1') WHERE parent IS NULL \gset")
        ((round != $3 / 2)) || statements+=("SELECT $pages AS halfway \gset")
    done
    statements+=("SELECT :skipped, :buffers, $pages / :halfway")
    for relation in "${churned_relations[@]}"; do statements+=(", pg_relation_size('$relation') / 8192"); done
    clone
    printf '%s\n' "${statements[@]}" |
        in_run run_psql --set skipped=0 --set buffers=0 --field-separator ' '
    quietly in_run sql "SELECT bt_index_check(indexrelid, true) FROM pg_index WHERE indrelid = 't'::regclass"
}

# Takes rows, rounds, a fillfactor and a filler's width.
compare_churn() {
    local name="fillfactor $3, width $4, $2 rounds" complete auto i goal
    use_template churn "$1" "fillfactor=$3" "width=$4"
    complete=$(churn_with complete "$1" "$2")
    auto=$(churn_with auto "$1" "$2")
    read -ra complete <<<"$complete"
    read -ra auto <<<"$auto"

    record "$name" 'runs that skip Reap' "${complete[0]}" "${auto[0]}" - "$(($2 * 2 / 3)).."
    record "$name" 'buffers touched' "${complete[1]}" "${auto[1]}" "$(calc "${auto[1]} / ${complete[1]}")" ..0.72
    for i in "${!churned_relations[@]}"; do
        goal=..1.02
        [[ ${churned_relations[i]} != t_balance ]] || goal=..1.05
        record "$name" "${churned_relations[i]} pages" "${complete[i + 3]}" "${auto[i + 3]}" \
            "$(calc "${auto[i + 3]} / ${complete[i + 3]}")" "$goal"
    done
    record "$name" 'growth in second half' "${complete[2]}" "${auto[2]}" \
        "$(calc "${auto[2]} / ${complete[2]}")" ..1.02
}

section_churn() {
    begin_section churn "here \"core\" is our complete strategy and \"ours\" is auto; ratio is auto over complete"
    compare_churn "$(scaled 500000)" 12 90 84
    compare_churn "$(scaled 100000)" 12 80 200
    compare_churn "$(scaled 100000)" 60 90 84
}
