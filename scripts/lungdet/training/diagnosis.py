"""Finding where a step went wrong by running it again. Healthy steps never come here."""

from functools import partial

import torch
from torch import Tensor, nn

from lungdet.model.network import nonfinite_entries
from lungdet.training.batches import Batch
from lungdet.training.trainer import DetectionTrainer


def first_nonfinite_layer(trainer: DetectionTrainer, batch: Batch) -> str | None:
    """The first place that is not finite when the batch is run again without loss scaling, or None.

    This changes BatchNorm's statistics, which the caller restores.
    """
    if not batch.images.isfinite().all():
        return "input"
    found: list[str] = []

    def watch(name: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if not found and isinstance(output, Tensor) and not output.isfinite().all():
            found.append(name or "output")

    network = trainer.network
    hooks = [module.register_forward_hook(partial(watch, name)) for name, module in network.named_modules()]
    try:
        loss = trainer.losses(batch, trainer.predict(batch, network))["loss"]
    finally:
        for hook in hooks:
            hook.remove()
    if found := found or nonfinite_entries(network.state_dict()):
        return found[0]
    if not loss.isfinite():
        return "loss"
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    gradients = dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))
    return next(reversed(nonfinite_entries(gradients)), None)  # gradients flow from the last layer to the first
