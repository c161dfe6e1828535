# shellcheck shell=sh
# The guest's part as the lab's router. guest.rs sets the variables, and types the lines.
set -eu
/bin/busybox mkdir /tmp/bin
/bin/busybox --install -s /tmp/bin
PATH=/tmp/bin:/tmp/job:$PATH
cd /tmp
cp job/config.yaml .
date -s "@$NOW"
mount -t bpf bpf /sys/fs/bpf
sysctl -w net.core.bpf_jit_enable=1 net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1

bring_up() {
	ip link set "$1" name "$2"
	sysctl -w "net.ipv6.conf.$2.accept_dad=0"
	ip link set "$2" up
	ip address add "$3/24" dev "$2"
	ip address add "$4/64" dev "$2"
}

bring_up eth0 lan0 "$LAN4" "$LAN6"
bring_up eth1 wan0 "$WAN4" "$WAN6"
ip route add default via "$ISP4"
ip -6 route add default via "$ISP6"
nft -f job/firewall.nft

anytls-gateway run -c config.yaml &
export gateway=$!
count=0
while read -r line; do
	eval "$line"
	count=$((count + 1))
	echo "router: line $count is done"
done </dev/console
