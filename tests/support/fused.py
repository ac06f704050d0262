"""Linear layers whose backward handles `weight.grad` itself, as fused kernels do."""

import torch
from torch import nn


class Taking(torch.autograd.Function):
    """As torchtitan's linear layer does, to add in its matrix product."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.weight
        if not weight.requires_grad:
            return grad @ weight, None
        earlier, weight.grad = weight.grad, None
        return grad @ weight, grad.t() @ x if earlier is None else earlier.addmm_(grad.t(), x)


class Setting(torch.autograd.Function):
    """The weight is not among its inputs."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.save_for_backward(x)
        ctx.layer = layer
        return x @ layer.weight.t()

    @staticmethod
    def backward(ctx, grad):
        (x,), weight = ctx.saved_tensors, ctx.layer.weight
        if weight.requires_grad:
            weight.grad = grad.t() @ x if weight.grad is None else weight.grad + grad.t() @ x
        return grad @ weight, None


class SettingSaved(torch.autograd.Function):
    """It finds the weight among its saved tensors."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        weight.grad = grad.t() @ x if weight.grad is None else weight.grad + grad.t() @ x
        return grad @ weight, None


class Fused(nn.Linear):
    def __init__(self, function, inputs, outputs):
        super().__init__(inputs, outputs, bias=False)
        self.function = function

    def forward(self, x):
        return self.function.apply(x, self if self.function is Setting else self.weight)
