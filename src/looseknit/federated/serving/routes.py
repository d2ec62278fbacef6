"""The server's routes. Each needs a token, and has a limit on its rate and its size."""

import asyncio
import contextlib
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from looseknit.federated.messages import RefusedError
from looseknit.federated.plan import PROCESS_HEADER
from looseknit.federated.serving.hub import Hub, StaleError

_REQUESTS_A_SECOND, _BURST = 100, 200
_LONGEST_POLL_SECONDS = 15.0
_STALL_SECONDS = 60.0
_PIECE_BYTES = 1 << 20

Handler = Callable[[Request, str], Awaitable[Response]]


class _Allowance:
    def __init__(self) -> None:
        self._left, self._at = float(_BURST), time.monotonic()

    def take(self) -> None:
        now = time.monotonic()
        self._left, self._at = min(self._left + (now - self._at) * _REQUESTS_A_SECOND, _BURST), now
        if self._left < 1:
            raise HTTPException(429, "Too many requests.", {"Retry-After": "1"})
        self._left -= 1


async def _try_later(request: Request, error: Exception) -> Response:
    """Such as a lack of descriptors or of disk, for which a client must not give up."""
    return Response("The server is short of resources.", 503, {"Retry-After": "1"})


def _streamed(message: bytes) -> Response:
    """Or each client's socket would hold a copy."""

    async def pieces() -> AsyncIterator[memoryview]:
        for first in range(0, len(message), _PIECE_BYTES):
            yield memoryview(message)[first : first + _PIECE_BYTES]

    length = {"Content-Length": str(len(message))}
    return StreamingResponse(pieces(), headers=length, media_type="application/octet-stream")


class Routes:
    def __init__(
        self,
        hub: Hub,
        vouch_for: Callable[[tuple[str, int]], None],
    ) -> None:
        """`vouch_for` is told the address of each request with a valid token."""
        self._vouch_for = vouch_for
        self._hub = hub
        self._allowances: dict[str | None, _Allowance] = defaultdict(_Allowance)
        self._uploading: set[str] = set()
        self._news, self._summing = asyncio.Event(), asyncio.Lock()

    def app(self) -> Starlette:
        gets = {
            "work": self._work,
            "model": self._model,
            "frozen": self._frozen,
            "step": self._step,
        }
        routes = [Route(f"/v1/{name}", self._guarded(self._claimed(h))) for name, h in gets.items()]
        routes += [
            Route("/v1/plan", self._guarded(self._give_plan)),
            Route("/v1/answer", self._guarded(self._claimed(self._answer)), methods=["POST"]),
            Route("/v1/goodbye", self._guarded(self._goodbye), methods=["POST"]),
            Route("/status", self._guarded(self._status, for_clients=False)),
        ]
        return Starlette(
            routes=routes, lifespan=self._lifespan, exception_handlers={OSError: _try_later}
        )

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: Starlette) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()

        def wake() -> None:
            news, self._news = self._news, asyncio.Event()
            news.set()

        def on_news() -> None:
            loop.call_soon_threadsafe(wake)

        self._hub.on_news = on_news
        yield

    def _guarded(
        self, handler: Handler, for_clients: bool = True
    ) -> Callable[..., Awaitable[Response]]:
        async def guarded(request: Request) -> Response:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            holder = self._hub.tokens.holder(token) if scheme.lower() == "bearer" else None
            self._allowances[holder.name if holder else None].take()  # strangers share one
            if holder is None:
                raise HTTPException(401, "The token is not valid.", {"WWW-Authenticate": "Bearer"})
            if request.client:
                self._vouch_for(request.client)
            if for_clients and holder.observer:
                raise HTTPException(403, "An observer's token only reads /status.")
            request.state.is_observer = holder.observer
            response = await handler(request, holder.name)
            response.headers["Cache-Control"] = "no-store"
            return response

        return guarded

    def _claimed(self, handler: Handler) -> Handler:
        async def claimed(request: Request, client: str) -> Response:
            verdict = self._hub.claims.claim(client, request.headers.get(PROCESS_HEADER, ""))
            if verdict == "taken":
                raise HTTPException(403, "another site is using it, and each needs its own.")
            if verdict == "wait":
                raise HTTPException(429, "the token was in use a moment ago", {"Retry-After": "1"})
            return await handler(request, client)

        return claimed

    async def _give_plan(self, request: Request, client: str) -> Response:
        return Response(self._hub.plan.model_dump_json(), media_type="application/json")

    async def _work(self, request: Request, client: str) -> Response:
        """Waits a while for work, for the end, or for a model after the one that was `seen`."""
        self._hub.hear(client)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_POLL_SECONDS):
                while True:
                    news = self._news
                    notice = await run_in_threadpool(self._hub.notice_for, client)
                    is_new = str(notice["model"]) != request.query_params.get("seen")
                    if is_new or "step" in notice or "ended" in notice:
                        return self._unless_revoked(request, JSONResponse(notice))
                    await news.wait()
        return JSONResponse(self._hub.heading())

    async def _step(self, request: Request, client: str) -> Response:
        """A heartbeat. It says whether the work in hand is still wanted."""
        wanted = self._hub.wants(client, step := request.query_params.get("step", ""))
        self._hub.hear(client, is_working=bool(step))
        shared = self._hub.claims.was_contested(client)
        return JSONResponse({"wanted": wanted, "again": self._hub.beat, "shared": shared})

    async def _model(self, request: Request, client: str) -> Response:
        self._hub.hear(client)
        return _streamed(self._hub.model[1])

    async def _frozen(self, request: Request, client: str) -> Response:
        self._hub.hear(client)
        return _streamed(self._hub.frozen)

    async def _answer(self, request: Request, client: str) -> Response:
        place = client, request.query_params.get("round", ""), request.query_params.get("step", "")
        if client in self._uploading:
            raise HTTPException(429, "One upload at a time.", {"Retry-After": "1"})
        self._uploading.add(client)
        try:
            # On disk until its turn, so that memory does not grow with the clients.
            with tempfile.SpooledTemporaryFile(_PIECE_BYTES) as file:
                await self._receive(request, file.write)
                async with self._summing:
                    self._unless_revoked(request, Response())
                    file.seek(0)
                    await run_in_threadpool(lambda: self._hub.submit(*place, file.read()))
        except RefusedError as error:
            raise HTTPException(409 if isinstance(error, StaleError) else 422, str(error)) from None
        finally:
            self._uploading.remove(client)
        return JSONResponse({"accepted": True})

    async def _receive(self, request: Request, write: Callable[[bytes], object]) -> None:
        largest = self._hub.largest_answer
        too_large = HTTPException(413, f"An answer has {largest:,} bytes at most.")
        if int(request.headers.get("content-length", 0)) > largest:
            raise too_large
        size, pieces = 0, request.stream()
        try:
            while piece := await asyncio.wait_for(anext(pieces, b""), _STALL_SECONDS):
                if (size := size + len(piece)) > largest:
                    raise too_large
                write(piece)
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, "The upload stopped.") from None

    async def _goodbye(self, request: Request, client: str) -> Response:
        is_holder = self._hub.claims.release(client, request.headers.get(PROCESS_HEADER, ""))
        why = request.query_params.get("why", "")
        await run_in_threadpool(self._hub.let_go, client, why, is_holder)
        return JSONResponse({})

    async def _status(self, request: Request, client: str) -> Response:
        site = None if request.state.is_observer else client
        return JSONResponse(await run_in_threadpool(self._hub.status, site))

    def _unless_revoked(self, request: Request, response: Response) -> Response:
        """It may have been, since the request began."""
        if self._hub.tokens.holder(request.headers["authorization"].partition(" ")[2]) is None:
            raise HTTPException(401, "The token is not valid.")
        return response
