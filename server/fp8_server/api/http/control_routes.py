"""The routes that change a running engine, under vLLM's names where it has them. They exist only if a flag asks."""

from typing import Annotated, Any, Literal, Self, TypeVar, cast, get_args

from fastapi import APIRouter, Depends, Request
from pydantic import Field, model_validator

from fp8_server.api.http.bodies import Body
from fp8_server.api.http.errors import ApiError, invalid
from fp8_server.api.http.service import Service
from fp8_server.engine import orders
from fp8_server.text.schema import Items, LeftOut, Schema, refused

Shape = TypeVar("Shape", bound=Body)
Printable = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=1024)]
Version = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,64}$")]  # It goes into headers.
Count = Annotated[int, Field(ge=0, lt=2**31)]
Json = dict[str, Any]

_UNPACKED = refused("Broadcast each tensor by itself")
_NO_PICKLES = refused("Handles of memory are pickles, which can run code. Broadcast the tensors")


class LoadWeightsBody(Body):
    model: Printable
    revision: Printable | None = None
    mode: orders.PauseMode = "wait"
    weight_version: Version | None = None


class AdapterName(Body):
    without_effect = ("lora_int_id",)

    lora_name: Printable


class LoadAdapterBody(AdapterName):
    lora_path: Printable
    revision: Printable | None = None
    load_inplace: bool = False


class TrainerAddress(Schema):
    master_address: Printable
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(1, ge=1, le=4096)
    world_size: int = Field(ge=2, le=4096)
    backend: Literal["gloo", "nccl"]  # Required, since vLLM's own sender speaks neither, and must get an error.
    packed: Annotated[Any, _UNPACKED] = None
    nccl_unique_id_b64: LeftOut = None


class JoinBody(Body):
    init_info: TrainerAddress


class StartBody(Body):
    without_effect = ("is_checkpoint_format",)

    mode: orders.PauseMode = "wait"


class Announcement(Schema):
    names: Items[Printable]
    dtype_names: Items[Printable]
    shapes: Items[Annotated[Items[Count], Field(max_length=8)]]
    packed: Annotated[Any, _UNPACKED] = None
    ipc_handles: Annotated[Any, _NO_PICKLES] = None
    ipc_handles_pickled: Annotated[Any, _NO_PICKLES] = None

    @model_validator(mode="after")
    def _require_equal_lengths(self) -> Self:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise ValueError("names, dtype_names and shapes must be equally long")
        return self


class UpdateBody(Body):
    update_info: Announcement


class FinishBody(Body):
    weight_version: Version | None = None


def control_routes(service: Service) -> APIRouter:
    async def authorize(request: Request) -> None:
        service.authorize(request, as_admin=True)

    router = APIRouter(tags=["Weights"], dependencies=[Depends(authorize)])
    routes = _Routes(service)
    for path in _Routes.POSTS:
        router.add_api_route(path, getattr(routes, path.rpartition("/")[2]), methods=["POST"])
    for path in _Routes.GETS:
        router.add_api_route(path, getattr(routes, path.rpartition("/")[2]), methods=["GET"])
    return router


class _Routes:
    POSTS = (
        *("/load_weights", "/pause", "/resume", "/reset_prefix_cache", "/sleep", "/wake_up"),
        *("/init_weight_transfer_engine", "/start_weight_update", "/update_weights", "/finish_weight_update"),
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    )
    GETS = ("/is_paused", "/is_sleeping", "/get_world_size")

    def __init__(self, service: Service) -> None:
        self._service = service
        self._control = service.control

    async def load_weights(self, request: Request) -> Json:
        """Read another checkpoint of the same model into the same memory."""
        body = await self._body(request, LoadWeightsBody)
        model = self._control.allowed_source(body.model)
        return await self._order(orders.LoadWeights(model, body.revision, body.mode, body.weight_version))

    async def pause(self, request: Request) -> Json:
        """New requests wait until /resume. `?mode=` is wait, keep or abort, for those that are running."""
        return await self._order(orders.Pause(_mode(request)))

    async def resume(self) -> Json:
        return await self._order(orders.Resume())

    async def reset_prefix_cache(self) -> Json:
        return await self._order(orders.ForgetPrefixes())

    async def sleep(self, request: Request) -> Json:
        """Give the GPU's memory back until /wake_up. The weights wait on the host."""
        if request.query_params.get("level", "1") not in ("1", "2"):
            raise invalid("`level` must be 1 or 2. To stop generating and keep the memory, use /pause")
        return await self._order(orders.Sleep(_mode(request)))

    async def wake_up(self, request: Request) -> Json:
        """`?tags=weights` leaves the KV cache for a later call."""
        tags = set(request.query_params.getlist("tags")) or {"weights", "kv_cache"}
        if not tags <= {"weights", "kv_cache"}:
            raise invalid("`tags` must be weights or kv_cache")
        return await self._order(orders.Wake("weights" in tags, "kv_cache" in tags))

    async def init_weight_transfer_engine(self, request: Request) -> Json:
        """Join a trainer's torch.distributed group."""
        info = (await self._body(request, JoinBody)).init_info
        self._control.require_allowed_trainer(info.master_address)
        if info.rank_offset + self._service.info.ranks > info.world_size:
            raise invalid(f"`world_size` leaves no room for this server's {self._service.info.ranks} ranks")
        join = orders.JoinTrainer(
            info.master_address, info.master_port, info.rank_offset, info.world_size, info.backend
        )
        return await self._order(join)

    async def start_weight_update(self, request: Request) -> Json:
        return await self._order(orders.StartUpdate((await self._body(request, StartBody)).mode))

    async def update_weights(self, request: Request) -> Json:
        """Receive the tensors that the trainer now broadcasts."""
        info = (await self._body(request, UpdateBody)).update_info
        return await self._order(orders.ReceiveWeights(info.names, info.dtype_names, info.shapes))

    async def finish_weight_update(self, request: Request) -> Json:
        return await self._order(orders.FinishUpdate((await self._body(request, FinishBody)).weight_version))

    async def load_lora_adapter(self, request: Request) -> Json:
        body = await self._body(request, LoadAdapterBody)
        if body.lora_name in self._control.base_names:
            raise invalid("`lora_name` is a name of the base model. Choose another")
        source = self._control.allowed_source(body.lora_path)
        return await self._order(orders.LoadAdapter(body.lora_name, source, body.revision, body.load_inplace))

    async def unload_lora_adapter(self, request: Request) -> Json:
        """Requests that have begun with the adapter finish with it."""
        name = (await self._body(request, AdapterName)).lora_name
        if name not in self._control.adapters:
            raise ApiError(404, "not_found", "`lora_name` names no adapter that is loaded. See /v1/models.")
        return await self._order(orders.UnloadAdapter(name))

    async def is_paused(self) -> Json:
        return {"is_paused": self._control.status.is_paused}

    async def is_sleeping(self) -> Json:
        return {"is_sleeping": self._control.status.is_sleeping}

    async def get_world_size(self) -> Json:
        return {"world_size": self._service.info.ranks}

    async def _body(self, request: Request, shape: type[Shape]) -> Shape:
        if request.headers.get("content-length", "0") == "0" and "transfer-encoding" not in request.headers:
            if any(field.is_required() for field in shape.model_fields.values()):
                raise invalid("the body must be a JSON object")
            return shape()
        return cast(Shape, await self._service.read_body(request, shape))

    async def _order(self, order: orders.Order) -> Json:
        await self._control.order(order)
        status = self._control.status
        return {"weight_version": status.version, "fingerprint": status.fingerprint}


def _mode(request: Request) -> orders.PauseMode:
    mode = request.query_params.get("mode", "wait")
    if mode not in get_args(orders.PauseMode):
        raise invalid("`mode` must be wait, keep or abort")
    return cast(orders.PauseMode, mode)
