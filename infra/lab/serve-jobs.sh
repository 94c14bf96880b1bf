#!/bin/bash
# Runs in the guest, so that many tests share one boot. The host puts a command in
# /scratch/jobs/N/command and sends N down a serial port, on which an idle guest sleeps.

run_job() {
    local job=/scratch/jobs/$1
    # shellcheck disable=SC2016
    setsid bash -c 'echo 0 >/proc/self/oom_score_adj; echo $$ >"$1/pid"; eval "set --; $(<"$1/command")"' \
        bash "$job" </dev/null >"$job/stdout" 2>"$job/stderr"
    echo $? >"$job/status"
}

echo -1000 >/proc/self/oom_score_adj
exec 3<"$(echo /dev/vport*p4)"
echo ready >/scratch/jobs/ready
# Unlike "&", a process substitution does not make its children ignore SIGINT.
while read -r -u 3 number; do
    : <(run_job "$number" 3<&- >/dev/null 2>&1)
done
