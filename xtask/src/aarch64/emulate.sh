#!/bin/sh
# Runs a command where aarch64 programs start under qemu-user, with Debian's C library for them.
# The rule that says so lives in a user namespace of the command's own, which takes Linux 6.7.
set -eu
export QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
exec unshare --user --map-root-user --mount sh -ec '
    mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
    cat /usr/lib/binfmt.d/qemu-aarch64.conf >/proc/sys/fs/binfmt_misc/register
    exec "$@"' sh "$@"
