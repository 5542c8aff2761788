"""Keeps the last few small targets, so that a repeated call does not generate their code again."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Hashable

from mixwell_kernels.compiler import ancestors
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.density.target import Target

# Together these hold them all to some tens of megabytes.
_TARGETS = 8
_ELEMENTS = 1 << 18  # in all the nodes of one
_NODES = 2000


class RecentTargets:
    def __init__(self) -> None:
        self._targets: OrderedDict[Hashable, Target] = OrderedDict()
        self._lock = threading.Lock()

    def key(self, spec: TargetSpec, use: Hashable) -> Hashable | None:
        """None for a large one. The order in which a graph grows decides the order of its sums, and so the
        bits of draws. So `use` must tell apart the calls that would grow it differently."""
        if sum(tensor.numel() for tensor in spec.tensors.values()) > _ELEMENTS:
            return None
        layout = [(name, str(tensor.dtype), tensor.shape) for name, tensor in spec.tensors.items()]
        digest = hashlib.blake2b(json.dumps([spec.kind, spec.fields, layout]).encode())
        for tensor in spec.tensors.values():
            digest.update(tensor.numpy().tobytes())
        return digest.digest(), use

    def find(self, key: Hashable | None) -> Target | None:
        with self._lock:
            return self._targets.get(key)

    def clear(self) -> None:
        with self._lock:
            self._targets.clear()

    def add(self, key: Hashable | None, target: Target) -> None:
        """Once its code has been generated."""
        nodes = ancestors([*(term.node for term in target.model.terms), *target.model.variables.values()])
        if key is None or len(nodes) > _NODES or sum(x.size for x in nodes if not x.varies) > _ELEMENTS:
            return
        with self._lock:
            self._targets[key] = target
            self._targets.move_to_end(key)
            if len(self._targets) > _TARGETS:
                self._targets.popitem(last=False)
