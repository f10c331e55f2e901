#!/bin/sh
# Runs a script on two ranks that share no network stack, /dev/shm or host name, as two machines would not.
# It needs root and iproute2.     examples/two_namespaces.sh python examples/llama.py
set -eu

space=meshfuse-$$
trap 'ip netns delete $space-0; ip netns delete $space-1' EXIT
ip netns add $space-0
ip netns add $space-1
ip link add wire netns $space-0 type veth peer name wire netns $space-1

ranks=
for rank in 0 1; do
    ip -n $space-$rank address add 192.0.2.$((rank + 1))/24 dev wire
    ip -n $space-$rank link set wire up
    ip -n $space-$rank link set lo up
    RANK=$rank LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 GLOO_SOCKET_IFNAME=wire \
        ip netns exec $space-$rank unshare --uts --ipc --pid --fork --mount-proc \
        sh -c 'hostname machine$RANK && mount -t tmpfs tmpfs /dev/shm && exec "$@"' sh "$@" &
    ranks="$ranks $!"
done

status=0
for process in $ranks; do
    wait "$process" || status=1
done
ip netns exec $space-0 sh -c 'echo "$(cat /sys/class/net/wire/statistics/tx_bytes) bytes left rank 0 over the wire"'
exit $status
