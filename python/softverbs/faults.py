"""Arms faults in this process, through the functions of `softverbs.h`."""

from __future__ import annotations

import errno
from dataclasses import dataclass

from . import _library


@dataclass(frozen=True)
class Fault:
    """A fault that has been armed."""

    spec: str
    id: int

    @property
    def fired(self) -> int:
        """How often the fault has fired, also after it was cleared."""
        return _library.call("softverbs_fault_fired", self.id)

    def clear(self) -> None:
        """Disarms the fault. If it holds the port down, the port comes up."""
        _library.call("softverbs_fault_clear", self.id)


class Faults:
    """A set of faults that are cleared together."""

    def __init__(self) -> None:
        self._armed: list[Fault] = []

    def arm(self, spec: str) -> Fault:
        """Arms a fault such as `call=ibv_reg_mr,errno=ENOMEM,nth=2`. Its counts start now."""
        if "\0" in spec:
            raise ValueError(f"the fault {spec!r} has a NUL character")
        try:
            fault = Fault(spec, _library.call("softverbs_fault_arm", spec.encode()))
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            raise ValueError(f"the fault {spec!r} is refused; stderr has the cause") from None
        self._armed.append(fault)
        return fault

    def clear(self) -> None:
        """Disarms the faults of this set. Those of `--fault` stay armed."""
        while self._armed:
            self._armed.pop().clear()
