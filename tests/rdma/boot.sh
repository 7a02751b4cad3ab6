#!/usr/bin/env bash
# The guest's first process. It joins the cards rxe0 and rxe1 by a cable, and runs /command.
export PATH=/usr/sbin:/usr/bin HOME=/tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
ln -s /proc/self/fd /dev/fd

# Soft-RoCE knows only one network namespace, where the kernel would take a shortcut between two
# local addresses. So rules that send each end's packets into the cable come before the local table.
add_card() {
  local number=$1 own=192.0.2.$(($1 + 1)) other=192.0.2.$((2 - $1))
  echo 1 >"/proc/sys/net/ipv6/conf/cable$number/disable_ipv6"
  echo 1 >"/proc/sys/net/ipv4/conf/cable$number/accept_local"
  ip address add "$own/24" dev "cable$number"
  ip link set "cable$number" up
  ip route add "$other" dev "cable$number" table "1$number"
  ip rule add pref "1$number" iif lo from "$own" lookup "1$number"
  ip rule add pref "2$number" iif lo oif "cable$number" lookup "1$number"
  rdma link add "rxe$number" type rxe netdev "cable$number"
}

(
  set -e
  hostname localhost
  busybox modprobe -a crc32_generic veth ib_uverbs rdma_rxe sch_netem
  ip link set lo up
  ip link add cable0 mtu 4200 type veth peer name cable1 mtu 4200
  ip rule add pref 100 lookup local
  ip rule del pref 0
  add_card 0
  add_card 1
  ulimit -l unlimited
  bash /command
) </dev/null >/dev/ttyS1 2>&1
echo "the command ended with $?" >/dev/ttyS1
busybox poweroff -f -d 1
