"""A trainer's end of a running server."""

import json
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import torch
import torch.distributed as dist
from torch import Tensor

from fp8 import ScaledTensor
from fp8_loaders.updates.tensors import Weight, by_tensor_name
from fp8_server.engine.live.trainer import PATIENCE, SCALE_SUFFIX, Link

_BATCH_BYTES = 1 << 30  # What is held at once of tensors that are made as they are asked for.
_BATCH_TENSORS = 1024


class WeightSender:
    """Sends weights to a server that has --enable-weight-updates and allows `tcp://HOST` as a --weight-source.

    `host` is this machine's address as the server reaches it. With a GPU as `device` the bytes go by NCCL, which
    needs another GPU than the server's. Otherwise they go by gloo.
    """

    def __init__(self, url: str, key: str, *, host: str = "127.0.0.1", device: str | torch.device = "cpu") -> None:
        self._url = url.rstrip("/")
        self._key = key
        self._host = host
        self._device = torch.device(device)
        self._link: Link | None = None

    def send(
        self,
        weights: Mapping[str, Weight] | Iterable[tuple[str, Weight]],
        version: str | None = None,
        mode: str = "wait",
    ) -> str:
        """One whole update, as `LLM.load_weights` takes it. Returns the version that the server now serves."""
        link, self._link = self._link or self._connect(), None  # After any error, the next update connects anew.
        self._call("/start_weight_update", {"mode": mode})
        for batch in _batches(by_tensor_name(weights)):
            self._send_batch(link, batch)
        reply = self._call("/finish_weight_update", {"weight_version": version})
        self._link = link
        return reply["weight_version"]

    def _connect(self) -> Link:
        size = 1 + self._call("/get_world_size")["world_size"]
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        listener = socket.create_server((self._host, 0))  # By itself, the store would listen on every interface.
        port = listener.getsockname()[1]
        store = dist.TCPStore(self._host, port, None, True, PATIENCE, False, master_listen_fd=listener.detach())
        address = {"master_address": self._host, "master_port": port, "world_size": size, "backend": backend}
        return self._beside(
            "/init_weight_transfer_engine", {"init_info": address}, lambda: Link(store, 0, size, backend, self._device)
        )

    def _send_batch(self, link: Link, batch: dict[str, Tensor]) -> None:
        def broadcast() -> None:
            for tensor in batch.values():
                link.broadcast(tensor.detach().to(link.device).contiguous())

        announcement = {
            "names": list(batch),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in batch.values()],
            "shapes": [list(tensor.shape) for tensor in batch.values()],
        }
        self._beside("/update_weights", {"update_info": announcement}, broadcast)

    def _beside(self, path: str, body: dict[str, Any], work: Callable[[], Any]) -> Any:
        """The server answers only once `work` has met it. If it refuses instead, `work` is left to time out."""
        pool = ThreadPoolExecutor(1)
        result = pool.submit(work)
        pool.shutdown(wait=False)
        self._call(path, body)
        return result.result()

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        headers = {"authorization": f"Bearer {self._key}", "content-type": "application/json"}
        request = Request(self._url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            with build_opener(ProxyHandler({})).open(request) as reply:
                return json.load(reply)
        except HTTPError as error:
            raise ValueError(f"{path} answered {error.code}: {error.read().decode(errors='replace')}") from None


def _batches(weights: Iterable[tuple[str, Weight]]) -> Iterator[dict[str, Tensor]]:
    batch: dict[str, Tensor] = {}
    for name, value in weights:
        if isinstance(value, ScaledTensor):
            batch |= {name: value.data, name + SCALE_SUFFIX: value.scale}
        else:
            batch[name] = value
        if len(batch) >= _BATCH_TENSORS or sum(tensor.nbytes for tensor in batch.values()) >= _BATCH_BYTES:
            yield batch
            batch = {}
    if batch:
        yield batch
