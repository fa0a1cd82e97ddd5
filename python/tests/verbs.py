"""A few verbs calls, for the test suites that `test_plugin.py` writes."""

import ctypes
import struct

_verbs = ctypes.CDLL(None, use_errno=True)
_verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
for _name in ["ibv_open_device", "ibv_alloc_pd", "ibv_reg_mr", "ibv_create_srq"]:
    getattr(_verbs, _name).restype = ctypes.c_void_p

# The device stays open, because closing it would also make the checker write its counts.
_context = ctypes.c_void_p(
    _verbs.ibv_open_device(ctypes.c_void_p(_verbs.ibv_get_device_list(None)[0]))
)


def register(*, frees_pd_early: bool = False) -> int:
    """Registers and deregisters a buffer. Returns the errno of `ibv_reg_mr`, or 0."""
    buffer = ctypes.create_string_buffer(64)
    pd = ctypes.c_void_p(_verbs.ibv_alloc_pd(_context))
    mr = ctypes.c_void_p(_verbs.ibv_reg_mr(pd, buffer, ctypes.c_size_t(len(buffer)), 0))
    errno = 0 if mr else ctypes.get_errno()
    if frees_pd_early:
        _verbs.ibv_dealloc_pd(pd)
    if mr:
        _verbs.ibv_dereg_mr(mr)
    _verbs.ibv_dealloc_pd(pd)
    return errno


def make_mistake() -> None:
    """Breaks the rule `still-in-use`, which is an error."""
    register(frees_pd_early=True)


def arm_empty_srq() -> None:
    """Breaks the rule `srq-limit`, which is a warning."""
    IBV_SRQ_LIMIT = 2
    # `ibv_srq_attr` is max_wr, max_sge and srq_limit. `ibv_srq_init_attr` has a pointer first.
    init_attr, attr = struct.pack("PIII", 0, 8, 1, 0), struct.pack("III", 0, 0, 4)
    pd = ctypes.c_void_p(_verbs.ibv_alloc_pd(_context))
    srq = ctypes.c_void_p(_verbs.ibv_create_srq(pd, ctypes.create_string_buffer(init_attr)))
    assert _verbs.ibv_modify_srq(srq, ctypes.create_string_buffer(attr), IBV_SRQ_LIMIT) == 0
    _verbs.ibv_destroy_srq(srq)
    _verbs.ibv_dealloc_pd(pd)
