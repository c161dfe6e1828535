#!/bin/busybox sh
# shellcheck shell=sh
# The guest's first process: mounts what the host shares, runs the job, and ends the machine.
/bin/busybox --install -s /bin
export PATH=/bin

# Without nosuid, each exec asks for an attribute, and MIPS misreads the host's number for "none".
share() {
	mkdir -p "$2" && mount -t 9p -o ro,nosuid,trans=virtio,version=9p2000.L,cache=loose,msize=65536 "$1" "$2"
}

prepare() {
	mkdir -p /proc /sbin
	mount -t proc proc /proc || return
	# The kernel loads the other modules through this, as the tests come to need them.
	ln -s /bin/busybox /sbin/modprobe
	for module in /boot-modules/*; do
		[ ! -f "$module" ] || insmod "$module" || return
	done
	[ ! -d /boot-modules ] || share modules /lib/modules || return

	share root /host &&
		mount -t proc proc /host/proc &&
		mount -t sysfs sysfs /host/sys &&
		mount -t devtmpfs devtmpfs /host/dev &&
		mount -t tmpfs tmpfs /host/run &&
		mount -t tmpfs tmpfs /host/tmp &&
		share job /host/tmp/job &&
		ip link set lo up || return

	# Joining a mount namespace leads to whatever is mounted on /, so a chroot alone would not last.
	cd /host && mount --move . /
}

if prepare; then
	echo "guest: Linux $(uname -rm), $(awk '/MemTotal/ { print $2 }' /proc/meminfo) kB of memory"
	PATH=/usr/sbin:/usr/bin:/sbin:/bin /bin/chroot . /bin/sh /tmp/job/run <dev/null
	echo "guest: exit status $?"
fi
reboot -f
