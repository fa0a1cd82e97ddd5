#!/bin/sh
# A Ceph cluster whose every connection is RDMA: a monitor on host1, an OSD on host2, and a client on
# host3, which stores the file `written` and fetches it as `read`.
set -eu

FSID=5a1d7c3e-0b52-4f6e-9d41-7e2c8a90b613
cat >ceph.conf <<END
[global]
fsid = $FSID
mon_host = v2:192.0.2.1:3300
public_network = 192.0.2.0/24
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
run_dir = $PWD
log_file = $PWD/\$name.log
mon_cluster_log_file = $PWD/cluster.log
mon_data = $PWD/mon
mon_data_avail_crit = 0
osd_data = $PWD/osd
osd_objectstore = memstore
osd_pool_default_size = 1

ms_type = async+rdma
ms_bind_msgr1 = false
ms_async_rdma_device_name = softverbs0
ms_async_rdma_gid_idx = 1
# The defaults take 4 GiB in each process.
ms_async_rdma_buffer_size = 32768
ms_async_rdma_send_buffers = 256
ms_async_rdma_receive_buffers = 1024
ms_async_rdma_receive_queue_len = 256
END

mkdir mon osd
monmaptool --create --fsid $FSID --addv a '[v2:192.0.2.1:3300]' monmap
ceph-mon --id a --mkfs --monmap monmap
ceph-mon --id a --foreground &
monitor=$!

ceph osd create
ceph-osd --id 0 --mkfs --no-mon-config
ssh host2 'echo $$ >osd.pid; exec ceph-osd --id 0 --foreground' &
osd=$!

ceph osd pool create objects 1
ssh host3 'rados --pool objects put object written && rados --pool objects get object read'

# Hosts share their process ids, so this reaches the OSD itself.
kill "$(cat osd.pid)"
wait $osd
kill $monitor
wait $monitor
