# shellcheck shell=bash
# The steps that every emulated machine's initramfs needs. To be sourced.

# The newest kernel of the Debian packages that are unpacked in $1.
newest_kernel() {
    printf '%s\n' "$1"/boot/vmlinuz-* | sort -V | tail -n 1
}

# copy_modules PACKAGES DIRECTORY MODULE...
# Copies modules of that kernel and all they need, uncompressed, and numbered in load order.
copy_modules() {
    local packages=$1 directory=$2 kernel module count=100
    kernel=$(newest_kernel "$packages")
    [[ -d $packages/lib ]] || ln -s usr/lib "$packages/lib"
    depmod -b "$packages" "${kernel##*/vmlinuz-}"
    modprobe -d "$packages" -S "${kernel##*/vmlinuz-}" --show-depends -a "${@:3}" |
        awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            count=$((count + 1))
            xz -dcf "$module" >"$directory/$count-$(basename "$module" .xz)"
        done
}

# Prints the directory $1, which has an /init, as an initramfs.
pack_initramfs() {
    chmod +x "$1/init"
    (cd "$1" && find . | cpio --quiet -o -H newc -R 0:0)
}
