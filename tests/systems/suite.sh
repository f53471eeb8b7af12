#!/bin/bash
# Runs inside the system under test, in the folder that `run` has filled. Arguments: groups of checks.
cd "$(dirname "$0")" || exit
ulimit -c 0
library=$PWD/libguarder.so passed=0 failed=0 options= only=$(<only)

# Only a hang lasts this long. It ends with status 124, and a lack of memory with 137.
plain() { timeout --kill-after 5 300 "$@" </dev/null; }
guarded() { plain env GUARDER_OPTIONS="$options" LD_PRELOAD="$library" "$@"; }

check() {
    local output start=$SECONDS
    [[ $* =~ $only ]] || return 0
    if output=$("$@" 2>&1); then
        passed=$((passed + 1))
    else
        echo "FAILED ($?) with '$options': $*"
        tail -n 8 <<<"$output"
        failed=$((failed + 1))
    fi
    ((SECONDS - start < 15)) || echo "took $((SECONDS - start)) s: $*"
}

# cases PROGRAM CASE...: each must exit 0. A case may bring arguments after spaces.
cases() {
    local case words
    for case in "${@:2}"; do
        read -ra words <<<"$case"
        check guarded "./$1" "${words[@]}"
    done
}

# reports TEXT COMMAND...: the command must die of SIGABRT with that report. Under `preset=debug`
# the access may be trapped instead, which ends in SIGSEGV.
reports() {
    local output status
    output=$(guarded "${@:2}" 2>&1)
    status=$?
    [[ $status/$options != 139/preset=debug ]] || status=134
    [[ $status == 134 && $output == *"guarder: $1"* ]] || { echo "$output" && false; }
}

prints() { [[ $(guarded "${@:2}") == "$1" ]]; }

same_output() {
    local expected actual
    expected=$(plain "$@") && actual=$(guarded "$@" 2>&1) && [[ $expected && $actual == "$expected" ]] ||
        { echo "${actual-}" && false; }
}

interface=(failures_set_errno null_and_zero every_alignment usable_size_is_usable)

any_libc() {
    check prints guarder ./which_allocator
    check reports "heap overflow" ./which_allocator overflow
    options=preset=debug check reports "heap overflow" ./which_allocator overflow
    cases interface "${interface[@]}" success_leaves_errno_alone page_aligned_blocks_may_be_protected \
        huge_blocks_may_be_freed_read_only figures_are_true
    cases life_cycle exit_among_busy_threads main_thread_leaves_first calls_while_threads_exit
    cases fork handlers_allocate threads_fork_at_once children_start_threads_and_fork_again \
        "fork_in_a_signal_handler 0" "fork_in_a_signal_handler 1"
    cases sandbox only_memory_calls_after_start_up
    check same_output lua5.4 -e 'local t = {} for i = 1, 5e4 do t[i % 5000 + 1] = ("ab"):rep(i % 300) .. i end
        table.sort(t) print(#table.concat(t), t[77])'
    check same_output mawk 'BEGIN { for (i = 0; i < 5e4; i++) seen[i * 7919 % 9001] = seen[i % 100] % 7 " " i
        for (key in seen) total += length(seen[key]); print total }'
}

# What depends on the C library more than on the kernel.
any_libc_in_depth() {
    cases fork streams_are_busy
    cases life_cycle first_call_in_a_late_destructor
    options=preset=strict cases interface "${interface[@]}"
    options=metadata=server cases fork threads_fork_at_once
    options=allocator=system check prints "$(./which_allocator)" ./which_allocator
    options=allocator=system cases interface every_alignment usable_size_is_usable
    options=allocator=system cases life_cycle exit_among_busy_threads
}

glibc() {
    cases interface other_names_share_the_heap
    options=allocator=system cases interface "${interface[@]}" other_names_share_the_heap figures_are_true
    cases life_cycle "first_call_of_the_process "{0..11} first_call_of_a_thread_with_a_small_stack
    cases fork heap_starts_inside_fork many_handlers_before_the_first_call "children_draw_their_own_addresses 24 0"
    cases fork_order a_thread_registers_handlers a_thread_opens_pipes
    cases hooks allocate_in_every_hook
    check same_output ./calls calls all 4 600 700 1 0 0
    check reports "heap overflow" ./calls sends_too_much
    cases calls waiting_calls_can_be_cancelled failures_are_libcs
    cases libc_names blocks_pass_to_and_from_libcs_functions
    cases operators every_pair failure_throws handler_runs_until_it_gives_up handler_may_throw
    options=strict_delete check reports "family mismatch" ./operators array_with_single_delete
    check same_output python3 -c 'import json, concurrent.futures as f
print(sum(f.ThreadPoolExecutor(4).map(lambda n: len(json.loads(json.dumps(["x" * n] * n))), range(600))))'
    check same_output g++ -O1 -S -o - -xc++ -include map -include string /dev/null
    check same_output bash -ec 'cd "$(mktemp -d -p .)"; git init -q -b main; cp ../*.h .; git add .; git write-tree'
}

everyday_programs() {
    check same_output perl -e 'push @{ $h{$_ % 997} }, "v$_" x ($_ % 9) for 1 .. 3e4; print length join "", map @$_, values %h'
    check same_output sqlite3 :memory: "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 20000)
        SELECT sum(length(s)) FROM (SELECT group_concat(i) AS s FROM n GROUP BY i % 101)"
    check same_output bash -c 'for i in {1..20}; do echo "$(seq $i 900 | sort -r | cksum)"; done'
}

# What depends on the kernel.
memory() {
    local habits
    mapfile -t habits < <(./habits)
    cases pages {a_file_is_left_alone,a_shared_segment_is_left_alone,a_lock_ends_with_its_block}\ {plain,pinned} \
        {protection_ends_with_its_block,discarding_is_no_overflow,pages_stay_put_after_mallopt}\ {plain,pinned}
    cases habits "${habits[@]}"
    cases limits address_limit_set_later data_limit locked_blocks_come_back_zeroed
    # This asks for more than strict accounting grants any allocator.
    (($(</proc/sys/vm/overcommit_memory) == 2)) || cases limits large_blocks_spare_mappings
}

# One boot tries both ways of counting memory, with huge pages wherever they fit.
kernel() {
    echo always >/sys/kernel/mm/transparent_hugepage/enabled || exit
    # So that whatever the kernel's own thread does to huge pages happens in every run.
    echo 100 >/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs || exit
    for overcommit in 0 2; do
        echo "Linux $(uname -r), vm.overcommit_memory=$overcommit"
        echo $overcommit >/proc/sys/vm/overcommit_memory || exit
        any_libc
        everyday_programs
        memory
    done
    cases overcommit blocks_are_freed_over_the_commit_limit
}

pkey() {
    local others
    check plain ./metadata has_keys
    options=metadata=pkey
    check reports "heap overflow" ./which_allocator overflow
    cases metadata key_covers_every_chunk key_in_a_signal_handler key_in_other_threads key_leaves_the_programs_keys_alone
    cases fork "fork_in_a_signal_handler 1"
    for others in preset=default preset=fast preset=strict sites=exact,sample=50; do
        options=$others,metadata=pkey,check_at_exit=on,stats=on cases metadata many_threads children_have_their_own_ledger
    done
}

# The launcher and the library, as they are installed under ./usr.
installed() {
    local flags
    for flags in "" --checked-copies; do
        library='' check prints guarder usr/bin/guarder $flags ./which_allocator
        library='' check reports "heap overflow" usr/bin/guarder $flags ./which_allocator overflow
    done
}

# Programs with the crate in them.
rust() {
    local library=
    check guarded plain/bin/word_index ./*.c
    check reports "heap overflow" plain/bin/caught_bug
    options=preset=debug check reports "heap overflow" plain/bin/caught_bug
    check grep -F "($PWD/plain/bin/caught_bug+0x" <<<"$(guarded plain/bin/caught_bug 2>&1)"
    options=on_error=abort check guarded malloc/bin/with_c 6
    options=on_error=abort check reports "heap overflow" malloc/bin/with_c 7
}

for group; do "$group"; done
echo "$passed checks passed, $failed failed"
((passed > 0 && failed == 0))
