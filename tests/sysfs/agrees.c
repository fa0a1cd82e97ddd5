/* sysfs says what the verbs say. */
#include <arpa/inet.h>
#include <assert.h>
#include <infiniband/verbs.h>
#include <net/if.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

int ibv_read_sysfs_file(const char *directory, const char *file, char *buffer, size_t size);

static const char *file(const char *directory, const char *format, ...)
{
	static char text[128];
	char name[128];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(name, sizeof(name), format, arguments);
	va_end(arguments);
	if (ibv_read_sysfs_file(directory, name, text, sizeof(text)) < 0) {
		perror(name);
		exit(1);
	}
	return text;
}

/* Prints the attributes that have no exact equivalent in the verbs. */
static void compare(struct ibv_device *device)
{
	struct ibv_context *context = ibv_open_device(device);
	const char *root = device->ibdev_path;
	struct ibv_device_attr attr;
	struct ibv_port_attr port;
	struct ibv_gid_entry entry;
	union ibv_gid gid;
	char text[128];
	int index;

	assert(!ibv_query_device(context, &attr) && !ibv_query_port(context, 1, &port));
	assert(!strcmp(file(device->dev_path, "ibdev"), device->name));
	file("/dev/infiniband", device->dev_name);
	assert(!strcmp(file(root, "fw_ver"), attr.fw_ver));
	printf("%s %#x/%s ", device->name, attr.vendor_id, file(root, "device/vendor"));
	assert(strtoul(file(root, "device/device"), NULL, 0) == attr.vendor_part_id);
	snprintf(text, sizeof(text), "::%s", file(root, "node_guid"));
	assert(inet_pton(AF_INET6, text, &gid) == 1 && gid.global.interface_id == attr.node_guid);

	assert(atoi(file(root, "ports/1/state")) == (int)port.state);
	assert(atoi(file(root, "ports/1/phys_state")) == port.phys_state);
	assert(strtoul(file(root, "ports/1/lid"), NULL, 0) == port.lid);
	assert(strtoul(file(root, "ports/1/sm_lid"), NULL, 0) == port.sm_lid);
	assert(strtoul(file(root, "ports/1/cap_mask"), NULL, 0) == port.port_cap_flags);
	printf("%d/%d/%s\n", port.active_width, port.active_speed, file(root, "ports/1/rate"));

	for (index = 0; index < port.gid_tbl_len; index++) {
		assert(inet_pton(AF_INET6, file(root, "ports/1/gids/%d", index), &gid) == 1);
		if (ibv_query_gid_ex(context, 1, index, &entry, 0) == ENODATA) {
			assert(!memcmp(&gid, &in6addr_any, sizeof(gid)));
			continue;
		}
		assert(!memcmp(&gid, &entry.gid, sizeof(gid)));
		assert(!strcmp(file(root, "ports/1/gid_attrs/types/%d", index),
			       entry.gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1"));
		if (port.link_layer == IBV_LINK_LAYER_ETHERNET)
			assert(if_nametoindex(file(root, "ports/1/gid_attrs/ndevs/%d", index)) ==
			       entry.ndev_ifindex);
	}
	assert(index > 1);
}

int main(void)
{
	for (struct ibv_device **device = ibv_get_device_list(NULL); *device; device++)
		compare(*device);
	return 0;
}
