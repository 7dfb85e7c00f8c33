# shellcheck shell=bash
# Arithmetic on measurements, and the table and the file that they go to.

calc() { awk -v OFMT=%.10g "BEGIN { print ($1) }"; }

median() {
    printf '%s\n' "$@" | sort -g |
        awk -v OFMT=%.10g '{ v[NR] = $1 } END { print (v[int((NR + 1) / 2)] + v[int(NR / 2) + 1]) / 2 }'
}

# Whole numbers in full, and others to three digits or so.
rounded() {
    awk -v n="$1" 'BEGIN {
        format = n == "-" ? "%s" : n == int(n) || n >= 100 ? "%.0f" : n >= 10 ? "%.1f" : "%.2f"
        printf format, n
    }'
}

print_row() { printf '%-36s %-27s %8s %8s %6s  %s\n' "$@"; }

begin_section() {
    section=$1
    printf '\n%s: %s\n' "$section" "$2"
    print_row case measure core ours ratio goal
}

# Takes a case, a measure, core's figure, ours and their ratio, with "-" for none, and perhaps a goal:
# "LOW..", "..HIGH" or "LOW..HIGH". The goal is for the ratio, or for our figure if there is no ratio.
# The row replaces an earlier run's in the results file.
record() {
    local figures=("$(rounded "$3")" "$(rounded "$4")" "$(rounded "$5")") goal=${6:-} judged=$5 verdict=
    if [[ $goal ]]; then
        local low=${goal%..*} high=${goal#*..}
        [[ $judged != - ]] || judged=$4
        verdict=$(calc "$judged >= ${low:-$judged} && $judged <= ${high:-$judged} ? \"met\" : \"MISSED\"")
    fi
    print_row "$1" "$2" "${figures[@]}" "$goal${goal:+ $verdict}"

    local IFS=$'\t' key=("$section" "$1" "$2")
    mkdir -p "${results%/*}"
    [[ -e $results ]] || printf 'section\tcase\tmeasure\tcore\tours\tratio\tgoal\tverdict\n' >"$results"
    awk -v key="${key[*]}$IFS" -v figures="${figures[*]}$IFS${goal:--}$IFS${verdict:--}" '
        index($0, key) == 1 { $0 = key figures; found = 1 }
        { print }
        END { if (!found) print key figures }' "$results" >"$results.new"
    mv "$results.new" "$results"
}

# Takes a case, a measure, the names of two arrays of paired figures, and perhaps a goal.
record_pairs() {
    local -n core_figures=$3 our_figures=$4
    local core ours
    core=$(median "${core_figures[@]}") ours=$(median "${our_figures[@]}")
    record "$1" "$2" "$core" "$ours" "$(calc "$core / $ours")" "${5:-}"
}
