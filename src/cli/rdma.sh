#!/bin/sh
# `rdma link` and `rdma dev` under softverbs. iproute2's tool asks the kernel, which does not know
# the devices; this one reads what the library shows in sysfs, and passes on any other command.

json='' object='' verb='' wanted='' extra=''
for word; do
    case $word in
    --json | -j | -jp | -pj | -jd | -dj) json=yes ;;
    --pretty | --details | -p | -d) ;;
    -*) extra=yes ;;
    *)
        if [ -z "$object" ]; then object=$word
        elif [ -z "$verb" ]; then verb=$word
        elif [ -z "$wanted" ]; then wanted=$word
        else extra=yes
        fi
        ;;
    esac
done

case $extra$object/${verb:-show} in
link/show | link/list | dev/show | dev/list) ;;
*)
    IFS=:
    set -f
    for directory in $PATH /usr/sbin /sbin; do
        # PATH may hold this script more than once.
        if [ -x "$directory/rdma" ] && ! grep -qs 'under softverbs' "$directory/rdma"; then
            exec "$directory/rdma" "$@"
        fi
    done
    echo "rdma: softverbs answers only 'link show' and 'dev show', and iproute2's rdma is not installed" >&2
    exit 1
    ;;
esac

number() {
    plain="$plain$1 $2 " members="$members,\"$1\":$2"
}
# An interface's name may hold nearly any byte.
text() {
    value=$(printf %s "$2" | tr '[:cntrl:]' '?')
    plain="$plain$1 $value "
    members="$members,\"$1\":\"$(printf %s "$value" | sed 's/["\\]/\\&/g')\""
}

describe() {
    if [ "$object" = dev ]; then
        plain="$place: $name: " members=''
        text node_type ca
        text fw "$(cat "$device/fw_ver")"
        text node_guid "$(cat "$device/node_guid")"
        text sys_image_guid "$(cat "$device/sys_image_guid")"
    else
        plain="link $name/1 " members=',"port":1'
        if [ "$(cat "$port/link_layer")" = InfiniBand ]; then
            text subnet_prefix "$(cut -d: -f1-4 "$port/gids/0")"
            number lid $(($(cat "$port/lid")))
            number sm_lid $(($(cat "$port/sm_lid")))
            number lmc "$(cat "$port/lid_mask_count")"
        fi
        text state "$(cut -d' ' -f2 "$port/state")"
        text physical_state "$(sed 's/.* Link/LINK_/' "$port/phys_state" | tr '[:lower:]' '[:upper:]')"
        if [ -e "$port/gid_attrs/ndevs/0" ]; then
            netdev=$(cat "$port/gid_attrs/ndevs/0")
            text netdev "$netdev"
            if index=$(cat "/sys/class/net/$netdev/ifindex" 2>/dev/null); then
                members="$members,\"netdev_index\":$index"
            fi
        fi
    fi
}

place=0 found='' records=''
while name=$(cat "/sys/class/infiniband_verbs/uverbs$place/ibdev" 2>/dev/null); do
    device=/sys/class/infiniband/$name port=/sys/class/infiniband/$name/ports/1
    case $wanted in
    '' | "$name" | "$name/" | "$name/1")
        describe
        found=yes records="$records,{\"ifindex\":$place,\"ifname\":\"$name\"$members}"
        [ "$json" ] || printf '%s\n' "$plain"
        ;;
    esac
    place=$((place + 1))
done

if [ "$place" = 0 ]; then
    echo "rdma: there is no softverbs device" >&2
    exit 1
elif [ -z "$found" ]; then
    echo "Wrong device name" >&2
    exit 1
elif [ "$json" ]; then
    printf '[%s]\n' "${records#,}"
fi
