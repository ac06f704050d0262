"""This rank's random generators: torch's, the device's, Python's and NumPy's."""

import random
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def capture(device: torch.device) -> RandomState:
    state = {"cpu": torch.get_rng_state().numpy(), "python": random.getstate(), "numpy": np.random.get_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device).numpy()
    return state


def restore(state: RandomState, device: torch.device) -> None:
    torch.set_rng_state(torch.from_numpy(state["cpu"]))
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(torch.from_numpy(state[device.type]), device)
