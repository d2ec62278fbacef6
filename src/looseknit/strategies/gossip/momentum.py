"""Momentum after mixing, in place of Adam's own.

Adam's momentum holds a worker's last ten gradients where no neighbour can see them, and so keeps
pulling the workers apart. Here Adam runs without it. A part of each move, whether a step or a swap,
is made at once, and the rest is pending: it is mixed along with the weights, and reaches them a
little at each step. This is a form of primal averaging.
"""

from typing import Any

import torch
from torch import Tensor, optim

from looseknit.replica import Replica

AT_ONCE = 0.12
_LATER = (1 - AT_ONCE) / AT_ONCE
_LEAST_BETA = 0.8
_LEAST_RATE = 5e-6  # a part of a smaller step would be rounded away
_LARGEST_MOMENT = 2.0  # over the root of the second moment

Group = dict[str, Any]


def released(beta: float) -> float:
    """The part of the pending moves that each step makes. Adam's own is 1 - beta."""
    return 0.75 * (1 - beta)


class Momentum:
    """The pending moves take the room of Adam's first moments.

    `restore_moments` turns them into the moments that would carry the weights as far, so that a
    `state_dict` is always one that plain Adam can go on from. The next step turns them back.
    """

    def __init__(self, replica: Replica, optimizer: optim.Optimizer) -> None:
        self._replica, self._optimizer, self._pending = replica, optimizer, replica.pending
        self._rates: dict[Tensor, float] = {}
        """By a group's first parameter, the mean rate of the steps whose moves are pending."""
        self._stepping: list[tuple[Group, list[Tensor], list[Tensor]]] = []

    @torch.no_grad()
    def begin_step(self, group: Group) -> bool:
        """If so, the group must step with no momentum or decay, and at `AT_ONCE` of its rate."""
        self._replica.holds_moments = False
        if type(self._optimizer) not in (optim.Adam, optim.AdamW):  # a subclass may step otherwise
            return False
        states = self._optimizer.state
        parameters = [p for p in group["params"] if p.grad is not None or states.get(p)]
        # Adam makes a parameter's state in its first step.
        if not (parameters and self._suits(group, parameters) and all(map(states.get, parameters))):
            self._restore(group)
            if group["params"]:
                self._rates.pop(group["params"][0], None)
            return False
        for parameter in parameters:
            state = states[parameter]
            if state["exp_avg"] is not self._pending.get(parameter):
                move = state["exp_avg"].div_(_size(state, group)).mul_(-self._reach(group))
                self._pending[parameter] = move.nan_to_num_(0, 0, 0)
            if parameter.grad is not None:  # Adam will copy the gradient here, and no more
                state["exp_avg"] = parameter.grad
        moves = [self._pending[parameter] for parameter in parameters]
        torch._foreach_add_(moves, parameters, alpha=-_LATER)
        self._stepping.append((group, parameters, moves))
        return True

    @torch.no_grad()
    def end_step(self, taken: bool) -> None:
        """The groups must have the user's settings again."""
        while self._stepping:
            group, parameters, moves = self._stepping.pop()
            for parameter, move in zip(parameters, moves, strict=True):
                self._optimizer.state[parameter]["exp_avg"] = move
            torch._foreach_add_(moves, parameters, alpha=_LATER)
            if taken:
                self._release(group, parameters, moves)

    @torch.no_grad()
    def restore_moments(self) -> None:
        if self._pending:
            for group in self._optimizer.param_groups:
                self._restore(group)
            self._replica.holds_moments = True

    def _release(self, group: Group, parameters: list[Tensor], moves: list[Tensor]) -> None:
        rate, part = group["lr"], released(float(group["betas"][0]))
        used = [p for p in parameters if p.grad is not None]
        if used and (decay := rate * group["weight_decay"]):
            torch._foreach_mul_(used, 1 - decay)
        torch._foreach_add_(parameters, moves, alpha=part)
        torch._foreach_mul_(moves, 1 - part)
        mean = self._mean_rate(group)
        self._rates[group["params"][0]] = mean + part * (rate - mean)

    def _reach(self, group: Group) -> float:
        """How far Adam's momentum carries a weight, for a first moment as large as its divisor."""
        beta = float(group["betas"][0])
        return self._mean_rate(group) * beta / (1 - beta)

    def _mean_rate(self, group: Group) -> float:
        return self._rates.get(group["params"][0], float(group["lr"]))

    def _restore(self, group: Group) -> None:
        for parameter in group["params"] if self._pending else ():
            state, move = self._optimizer.state.get(parameter), self._pending.pop(parameter, None)
            if state and move is not None and move is state["exp_avg"]:
                move.div_(-self._reach(group)).clamp_(-_LARGEST_MOMENT, _LARGEST_MOMENT)
                move.mul_(_size(state, group))

    def _suits(self, group: Group, parameters: list[Tensor]) -> bool:
        """Other steps would change the gradients, or round the pending moves away."""
        return (
            group["betas"][0] >= _LEAST_BETA
            and not isinstance(group["lr"], Tensor)
            and group["lr"] >= _LEAST_RATE
            and (group["decoupled_weight_decay"] or not group["weight_decay"])
            and not (group["maximize"] or group["capturable"] or group["differentiable"])
            and all(p.dtype in (torch.float32, torch.float64) for p in parameters)
        )


def _size(state: dict[str, Tensor], group: Group) -> Tensor:
    """What Adam divides by."""
    unbiased = state["exp_avg_sq"] / (1 - group["betas"][1] ** state["step"].clamp(min=1))
    size: Tensor = unbiased.sqrt_().add_(1e-12)
    return size
