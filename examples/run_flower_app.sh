#!/usr/bin/env bash
# Runs flower_app.py on a SuperLink and five SuperNodes on loopback. Node 0 lies, and node 4 is
# killed in round 4. Fails unless the model still learns.
set -euo pipefail
set -m  # gives each job a process group, so that its children stop with it

export FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1
FLWR_HOME=$(mktemp -d)
export FLWR_HOME
groups=()
stop() {
    for group in "${groups[@]}"; do kill -KILL -- "-$group" 2>/dev/null || true; done
    rm -rf "$FLWR_HOME"
}
trap stop EXIT

cat > "$FLWR_HOME/config.toml" <<END
[superlink.loopback]
address = "127.0.0.1:9100"
insecure = true
END

flower-superlink --insecure --host 127.0.0.1 --port 9100 \
    --disable-runtime-dependency-installation > "$FLWR_HOME/superlink.log" 2>&1 &
superlink=$!
groups+=("$superlink")
disown
until (: < /dev/tcp/127.0.0.1/9100) 2>/dev/null; do
    kill -0 "$superlink" || { cat "$FLWR_HOME/superlink.log"; exit 1; }
    sleep 1
done

for node in 0 1 2 3 4; do
    flower-supernode --insecure --superlink 127.0.0.1:9100 --host 127.0.0.1 --port "911$node" \
        --node-config "partition-id=$node" > "$FLWR_HOME/node$node.log" 2>&1 &
    groups+=("$!")
    disown
done
victim=$!

flwr run "$(dirname "$0")" loopback --stream 2>&1 | tee "$FLWR_HOME/run.log" |
    while IFS= read -r line; do
        echo "$line"
        if [[ $line == *"[ROUND 4/"* ]]; then
            echo "Killing node 4."
            kill -KILL -- "-$victim"
        fi
    done

# The true weights are 1, 1 and 1.
grep -Eq 'Learned weights:( (0\.9[5-9]|1\.0[0-4])[0-9]){3}' "$FLWR_HOME/run.log"
