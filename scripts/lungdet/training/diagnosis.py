"""Finding the layer where a step first became non-finite. Healthy steps never come here."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lungdet.detector.network import nonfinite_entries


def first_nonfinite_layer(
    network: nn.Module, cause: str, images: Tensor | None, recompute_loss: Callable[[], Tensor] | None
) -> tuple[str, bool]:
    """The layer, and whether the fault came back when the batch was run again without loss scaling.

    That run changes the network's buffers, which the caller restores.
    """
    gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    # Gradients flow from the last layer to the first.
    suspects = {"statistics": dict(network.named_buffers()), "gradient": dict(reversed(gradients.items()))}
    seen = next(iter(nonfinite_entries(suspects.get(cause, {}))), "loss" if cause == "loss" else "output")
    if images is not None and not images.isfinite().all():
        return "input", True
    layer = _rerun(network, recompute_loss) if recompute_loss else None
    return layer or seen, layer is not None


def _rerun(network: nn.Module, recompute_loss: Callable[[], Tensor]) -> str | None:
    found: list[str] = []

    def watch(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if not found and isinstance(output, Tensor) and not output.isfinite().all():
            found.append(name or "output")

    modules = [(n, m) for n, m in network.named_modules() if not isinstance(m, torch.jit.ScriptModule)]
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in modules]
    try:
        with torch.compiler.set_stance("force_eager"):
            loss = recompute_loss()
    finally:
        for hook in hooks:
            hook.remove()
    if found := found or nonfinite_entries(network.state_dict()):
        return found[0]
    if not loss.isfinite():
        return "loss"
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(loss, list(trained.values()), allow_unused=True)
    return next(reversed(nonfinite_entries(dict(zip(trained, gradients, strict=True)))), None)
