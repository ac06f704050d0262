"""Muon for sharded weights."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from shardwise.coordinator import meet
from shardwise.optim._shards import local, reduced
from shardwise.optim._whole_matrices import map_whole

_LR_SCALES: dict[str | None, Callable[[int, int], float]] = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass(frozen=True)
class _Matrix:
    weight: torch.Tensor
    group: dict[str, Any]


class Muon(torch.optim.Optimizer):
    """Momentum whose update to each matrix is orthogonalised. Every rank must call `step`.

    For matrices, the arguments and the update are those of `torch.optim.Muon` on the unsharded model. Each matrix is
    put together and orthogonalised on one rank only.

    Other parameters take AdamW's update, with `adamw_betas` and `adamw_eps`. So do all parameters of a group with
    `"orthogonalize": False`, which is where embeddings and output heads belong. With `adjust_lr_fn="match_rms_adamw"`
    one learning rate suits both kinds.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
            "adamw_betas": adamw_betas,
            "adamw_eps": adamw_eps,
            "orthogonalize": True,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = {**self.defaults, **param_group}
        for name in ("lr", "weight_decay", "momentum", "eps", "ns_steps", "adamw_eps"):
            if not options[name] >= 0:
                raise ValueError(f"{name} must be 0 or more, got {options[name]}")
        if options["adjust_lr_fn"] not in _LR_SCALES:
            raise ValueError(f"adjust_lr_fn must be one of {list(_LR_SCALES)}, got {options['adjust_lr_fn']!r}")
        if len(options["ns_coefficients"]) != 3:
            raise ValueError(f"ns_coefficients must be three numbers, got {options['ns_coefficients']}")
        if len(options["adamw_betas"]) != 2 or not all(0 <= beta < 1 for beta in options["adamw_betas"]):
            raise ValueError(f"adamw_betas must be two numbers from 0 to below 1, got {options['adamw_betas']}")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        matrices: dict[DeviceMesh | None, list[_Matrix]] = {}
        others: list[tuple[dict[str, Any], list[torch.Tensor]]] = []
        for group in self.param_groups:
            others.append((group, []))
            for weight in group["params"]:
                if weight.grad is None or not weight.numel():
                    continue
                if weight.grad.is_sparse or weight.is_complex():
                    raise TypeError("Muon takes neither sparse gradients nor complex params; use another optimizer")
                if group["orthogonalize"] and weight.ndim == 2:
                    mesh = weight.device_mesh if isinstance(weight, DTensor) else None
                    matrices.setdefault(mesh, []).append(_Matrix(weight, group))
                else:
                    others[-1][1].append(weight)

        # Pipeline stages step at different times, so only a mesh that spans the job can meet.
        if any(mesh is not None and mesh.size() == dist.get_world_size() for mesh in matrices):
            meet("Muon.step()")
        for matrix in matrices.pop(None, []):
            _update(matrix, _orthogonalize(self._advance_momentum(matrix), matrix.group))
        for on_one_mesh in matrices.values():
            self._step_sharded(on_one_mesh)
        for group, weights in others:
            self._step_adamw(group, weights)

    def _step_sharded(self, matrices: list[_Matrix]) -> None:
        # A round lasts as long as its largest matrix, so like sizes go together.
        matrices = sorted(matrices, key=lambda matrix: matrix.weight.numel())
        layouts = [matrix.weight for matrix in matrices if isinstance(matrix.weight, DTensor)]
        ranks = layouts[0].device_mesh.size()
        for start in range(0, len(matrices), ranks):
            self._step_round(matrices[start : start + ranks], layouts[start : start + ranks])

    def _step_round(self, matrices: list[_Matrix], layouts: list[DTensor]) -> None:
        directions = [self._advance_momentum(matrix) for matrix in matrices]
        updates = map_whole(lambda index, whole: _orthogonalize(whole, matrices[index].group), layouts, directions)
        for matrix, update in zip(matrices, updates, strict=True):
            _update(matrix, update)

    def _advance_momentum(self, matrix: _Matrix) -> torch.Tensor:
        """Add the gradient to the momentum, and return this rank's block of the direction to orthogonalise."""
        state, beta = self.state[matrix.weight], matrix.group["momentum"]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(matrix.weight)
        momentum, gradient = local(state["momentum_buffer"]), _local_gradient(matrix.weight)
        momentum.lerp_(gradient, 1 - beta)
        return (gradient.lerp(momentum, beta) if matrix.group["nesterov"] else momentum).bfloat16()

    def _step_adamw(self, group: dict[str, Any], weights: list[torch.Tensor]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(
                    step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
                )
        adamw(
            [local(weight) for weight in weights],
            [_local_gradient(weight) for weight in weights],
            [local(state["exp_avg"]) for state in states],
            [local(state["exp_avg_sq"]) for state in states],
            [],
            [state["step"] for state in states],
            amsgrad=False,
            beta1=group["adamw_betas"][0],
            beta2=group["adamw_betas"][1],
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["adamw_eps"],
            maximize=False,
        )


def _local_gradient(weight: torch.Tensor) -> torch.Tensor:
    assert weight.grad is not None
    return local(reduced(weight.grad, weight))


def _update(matrix: _Matrix, direction: torch.Tensor) -> None:
    lr, block = float(matrix.group["lr"]), local(matrix.weight)
    scale = _LR_SCALES[matrix.group["adjust_lr_fn"]](*matrix.weight.shape)
    block.mul_(1 - lr * matrix.group["weight_decay"]).add_(direction.to(block.device), alpha=-lr * scale)


def _orthogonalize(matrix: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
    """Push the singular values of a bf16 matrix towards 1 by Newton-Schulz iteration."""
    tall = matrix.size(0) > matrix.size(1)
    matrix = matrix.T if tall else matrix
    # Most CPUs multiply bf16 far more slowly than fp32. Rounding each fp32 product gives the same numbers.
    dtype = torch.float32 if matrix.device.type == "cpu" else torch.bfloat16

    def rounded(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.bfloat16().to(dtype)

    linear, cubic, quintic = group["ns_coefficients"]
    estimate = rounded(matrix / matrix.norm().clamp(min=group["eps"]))
    for _ in range(group["ns_steps"]):
        gram = rounded(estimate @ estimate.T)
        polynomial = rounded(torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic))
        estimate = rounded(torch.addmm(estimate, polynomial, estimate, beta=linear))
    return (estimate.T if tall else estimate).bfloat16()
