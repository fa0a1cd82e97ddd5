#!/usr/bin/env bash
# Cargo's runner for an aarch64 test that needs a real kernel: boot.sh GUEST PROGRAM [ARGS...]
#
# GUEST holds Debian's arm64 kernel and busybox, unpacked. The emulated machine has no network, and
# sees the current directory, read-only, and Cargo's target directory, each at its own path.
set -euo pipefail
# shellcheck source=tests/interop/initramfs.sh
. "${0%/*}/../../../tests/interop/initramfs.sh"
guest=$1 command=("${@:2}") PATH=$PATH:/usr/sbin:/sbin
work=$(mktemp -d -p "$CARGO_TARGET_DIR")
trap 'rm -rf "$work"' EXIT

# The machine has no compiler. A suite builds its C programs when it lists its tests.
"${0%/*}/emulate.sh" "${command[0]}" --list >/dev/null

root=$work/root
mkdir -p "$root"/{bin,dev,lib,proc,sys,tmp}
cp "$(find "$guest" -path '*/bin/busybox')" "$root/bin"
cp -P /usr/aarch64-linux-gnu/lib/*.so.* "$root/lib"
copy_modules "$guest" "$root" virtio_pci 9pnet_virtio 9p

cat >"$root/init" <<INIT
#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
for module in /*.ko; do insmod "\$module"; done
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mkdir /dev/shm
mount -t tmpfs tmpfs /dev/shm
mount -t tmpfs tmpfs /tmp
ip link set lo up
share() { mkdir -p "\$2" && mount -t 9p -o trans=virtio,msize=512000,cache=loose "\$@"; }
share checkout ${PWD@Q}
share target ${CARGO_TARGET_DIR@Q}
cd ${PWD@Q}
set +e
{ PATH=/bin CC=${CC@Q} ${command[*]@Q}; echo \$? >${work@Q}/status; } </dev/null 2>&1 | cat
poweroff -f
INIT
pack_initramfs "$root" >"$work/initrd"

share=local,security_model=none,multidevs=remap
timeout --foreground 2h qemu-system-aarch64 -machine virt -cpu neoverse-n1 -accel tcg -smp 2 -m 4G \
    -nodefaults -display none -no-reboot -serial stdio \
    -kernel "$(newest_kernel "$guest")" -initrd "$work/initrd" \
    -append 'console=ttyAMA0 quiet panic=-1 mitigations=off' \
    -virtfs "$share,mount_tag=checkout,path=${PWD//,/,,},readonly=on" \
    -virtfs "$share,mount_tag=target,path=${CARGO_TARGET_DIR//,/,,}" </dev/null
[[ -s $work/status ]] || { echo "the machine stopped before the test finished" >&2; exit 125; }
exit "$(<"$work/status")"
