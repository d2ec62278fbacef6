"""Federated learning: one model, trained by clients that keep their data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from looseknit.errors import require_extra

if TYPE_CHECKING:
    from looseknit.federated.joining.client import join
    from looseknit.federated.serving.server import serve
    from looseknit.federated.serving.tokens import create_token, revoke_token
    from looseknit.federated.simulation.simulator import simulate

__all__ = ["create_token", "join", "revoke_token", "serve", "simulate"]

_HOMES = dict(join="joining.client", serve="serving.server", simulate="simulation.simulator")


def __getattr__(name: str) -> Any:
    if name == "join":
        require_extra("federated", "httpx")
    if name in __all__:  # most need torch, which takes seconds to import
        return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'serving.tokens')}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
