#!/bin/bash
# Runs in the guest. Takes jobs from the working directory, which it shares with the host:
# N.job is a command; N.ready appears once it listens, N.out holds its output, N.status its end.

listens() {
    [[ $(ss -Hltn) ]] || rdma resource show cm_id | grep -q LISTEN
}

for ((n = 0; ; n++)); do
    until [[ -e $n.job ]]; do sleep 0.1; done
    timeout 100 sh "$n.job" >"$n.out" 2>&1 &
    job=$!
    if [[ -e $n.serves ]]; then
        while kill -0 "$job" 2>/dev/null && ! listens; do sleep 0.1; done
        touch "$n.ready"
    fi
    wait "$job"
    echo $? >"$n.ending"
    mv "$n.ending" "$n.status"
done
