"""One spelling for each device, so that devices can be compared."""

from __future__ import annotations

import torch

from pdtransfer.errors import ConfigError

CPU = torch.device("cpu")


def resolve(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ConfigError(f"the device {device} is not supported; use cpu or cuda")
    if not torch.cuda.is_available():
        raise ConfigError(f"{device} was asked for, but torch sees no GPU here; use cpu")
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ConfigError(f"there is no {device}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", index)
