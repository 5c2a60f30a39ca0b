"""Spreads a sweep over a Ray cluster that is already running: one case for each free device."""

import logging
import os
import socket
from collections.abc import Generator, Sequence
from functools import cache
from typing import Any

from steptime.measurement.environment import Hardware, resolved_name
from steptime.measurement.processes.messages import Request, Response
from steptime.measurement.processes.worker import Worker
from steptime.spec.errors import SteptimeError, either, require_extra
from steptime.spec.result import Result
from steptime.spec.text import last_line

_ACCELERATOR = "accelerator_type:"
_CONNECT_TIMEOUT_S = 5


class ClusterExecutor:
    def __init__(self, address: str, device: str | None) -> None:
        """A sweep runs on one kind of device; `device` chooses among the cluster's."""
        require_extra("cluster", "ray")
        _check_address(address)
        import ray

        self._ray, self._owns_connection = ray, not ray.is_initialized()
        self.node_size: int | None = None
        if self._owns_connection:
            try:
                ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise SteptimeError(f"cannot join the Ray cluster at {address}: {_cause(error)}") from None
        try:
            self._choose_nodes(device)
        except BaseException:
            self.close()
            raise

    def _choose_nodes(self, device: str | None) -> None:
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        pools: dict[str | None, list[dict[str, float]]] = {}
        for node in [node for node in nodes if node.get("GPU")] or nodes:
            pools.setdefault(next((name for name in node if name.startswith(_ACCELERATOR)), None), []).append(node)
        found: dict[str, tuple[str | None, Hardware]] = {}
        for self._accelerator, self._nodes in pools.items():
            reply = self._finish(self._submit(None, None))
            if reply.status != "ok":
                raise SteptimeError(reply.value)
            found[reply.value.name] = self._accelerator, reply.value
        name = next(iter(found)) if len(found) == 1 else resolved_name(device or "")
        if name not in found:
            raise SteptimeError(f"the cluster has several kinds of GPU; choose {either(found)} with --device")
        self._accelerator, hardware = found[name]
        self._nodes = pools[self._accelerator]
        self.hardware = hardware._replace(devices=self._most("GPU") or hardware.devices)

    def _most(self, resource: str) -> int:
        return int(max(node.get(resource, 0) for node in self._nodes))

    def _submit(self, request: Request | None, expected: Hardware | None) -> Any:
        if gpus := self._most("GPU"):
            ranks = request.ranks if request else 1
            # Each GPU comes with its share of the node's cores.
            needs: dict[str, Any] = {"num_gpus": ranks, "num_cpus": self._cores_per_gpu(gpus) * ranks}
        else:
            # Two cases on one processor would time each other.
            needs = {"num_cpus": self._most("CPU")}
        if self._accelerator:
            needs["resources"] = {self._accelerator: 0.001}
        # By default Ray ends a process after a GPU task, and torch would be imported for every case.
        return self._ray.remote(max_calls=0, max_retries=0, **needs)(_run_on_node).remote(request, expected)

    def _cores_per_gpu(self, gpus: int) -> int:
        return int(min(node.get("CPU", 0) for node in self._nodes)) // gpus

    def _finish(self, task: Any) -> Response:
        try:
            reply: Response = self._ray.get(task)
        except self._ray.exceptions.RayError as error:
            return Response("error", f"a node failed; each needs steptime[measure] installed: {_cause(error)}")
        return reply

    def run(self, requests: Sequence[Request]) -> Generator[tuple[int, Response], None, None]:
        pending = {self._submit(request, self.hardware): position for position, request in enumerate(requests)}
        try:
            while pending:
                (task,), _ = self._ray.wait(list(pending))
                yield pending.pop(task), self._finish(task)
        finally:
            for task in pending:
                self._ray.cancel(task, force=True)

    def close(self) -> None:
        if self._owns_connection:
            self._ray.shutdown()


def _check_address(address: str) -> None:
    """Ray would start a cluster of its own for "local", and retry a dead address for many minutes."""
    if address == "auto":
        return
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not (host and port.isdigit() and int(port) < 2**16):
        raise SteptimeError(f"cluster cannot be {address!r}: give a running Ray cluster's HOST:PORT, or auto")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise SteptimeError(f"no Ray cluster answers at {address} ({error}); see `ray status`") from None


def _run_on_node(request: Request | None, expected: Hardware | None) -> Response:
    """With no request, the node's hardware."""
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        worker = _worker(gpus)
    except SteptimeError as error:
        return Response("error", str(error))
    node, found = socket.gethostname(), worker.hardware
    if request is None or expected is None:
        return Response("ok", found)
    if (found.name, found.versions) != (expected.name, expected.versions):
        return Response("error", f"node {node} differs from the others in its device ({found.name}) or its libraries")
    reply = worker.call(request)
    if isinstance(reply.value, Result):
        reply.value.tags |= {"node": node} | ({"node_gpus": gpus} if gpus else {})
    return reply


@cache
def _worker(visible_gpus: str | None) -> Worker:
    """One for each set of GPUs that Ray gives this process. An idle one holds none of their memory."""
    return Worker()


def _cause(error: Exception) -> str:
    return last_line(str(error))[:200]
